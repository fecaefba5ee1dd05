//! The `bellglass-jailer` program. Its code is in this package's library.

fn main() -> std::process::ExitCode {
    bellglass_jailer::main()
}
