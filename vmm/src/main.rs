fn main() {
    bellglass_vmm::main()
}
