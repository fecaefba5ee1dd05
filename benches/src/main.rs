fn main() -> std::process::ExitCode {
    bellglass_bench::main()
}
