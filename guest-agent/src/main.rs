fn main() -> std::process::ExitCode {
    bellglass_agent::main()
}
