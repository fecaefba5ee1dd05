//! The `bellglass-snapshot` program. Its code is in the library's `snapshot::editor`.

fn main() -> std::process::ExitCode {
    bellglass_vmm::snapshot_editor()
}
