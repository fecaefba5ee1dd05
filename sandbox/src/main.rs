fn main() -> std::process::ExitCode {
    bellglass_sandbox::main()
}
