fn main() -> std::process::ExitCode {
    bellglass_jailer::main()
}
