fn main() -> std::process::ExitCode {
    bellglass_vmm::main()
}
