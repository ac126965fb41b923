fn main() -> std::process::ExitCode {
    rekindle::run_command_line()
}
