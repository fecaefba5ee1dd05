//! The `bellglass` program, which only calls the library of this crate.

fn main() -> std::process::ExitCode {
    bellglass_cli::main()
}
