fn main() -> std::process::ExitCode {
    bellglass_vmm::snapshot_editor()
}
