fn main() -> std::process::ExitCode {
    bellglass_cli::main()
}
