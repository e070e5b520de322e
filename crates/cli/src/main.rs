//! The `anekit` command.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let launcher = env::current_exe().map_or(Vec::new(), |program| vec![program.into()]);
    anekit_cli::run(launcher, &env::args_os().collect::<Vec<_>>())
}
