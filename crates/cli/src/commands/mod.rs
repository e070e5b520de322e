//! One file for each command, and the flags that they share.

mod cache;
mod compile;
mod doctor;
mod generate;
mod run;
mod score;
mod self_test;

use std::str::FromStr;

use anekit::{Device, Error, Options};
use clap::Args;

pub use self::cache::Cache;
pub use self::compile::Compile;
pub use self::doctor::Doctor;
pub use self::generate::Generate;
pub use self::run::Run;
pub use self::score::Score;
pub use self::self_test::SelfTest;
use crate::terminal::Terminal;

/// The flags of every command that computes.
#[derive(Args)]
struct Compute {
    /// auto, ane, cpu, sim or sim:CHIP (m1 to m5, with -pro, -max or -ultra)
    #[arg(long, default_value = "auto", value_parser = parse::<Device>)]
    device: Device,
    /// Threads on the processor [default: all cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl Compute {
    fn options(&self, terminal: &Terminal) -> Options {
        let progress = terminal.progress.clone();
        let mut options = Options::new().device(self.device).on_event(move |event| progress.show(event));
        options.settings_mut().self_test_command = SelfTest::command();
        set(options, self.threads, Options::threads)
    }
}

/// Applies a builder method if its flag was given.
fn set<Builder, T>(builder: Builder, flag: Option<T>, method: impl FnOnce(Builder, T) -> Builder) -> Builder {
    match flag {
        Some(value) => method(builder, value),
        None => builder,
    }
}

/// Parses a flag's value, with the error on one line as clap shows it.
fn parse<T: FromStr<Err = Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: Error| format!("{}; {}", error.cause(), error.remedy()))
}
