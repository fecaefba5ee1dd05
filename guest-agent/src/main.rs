//! Starts the guest agent. Its code is in the library, so that the fuzz targets can reach it.

fn main() -> std::process::ExitCode {
    bellglass_agent::main()
}
