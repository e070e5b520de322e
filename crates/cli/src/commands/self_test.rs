//! The hidden command that runs one route's self-test, so that a crash in Apple's code ends only a child.

use anekit::Result;
use anekit_runtime::Settings;
use anekit_runtime::device::ane::self_test_here;
use clap::Args;

use crate::terminal::Terminal;

#[derive(Args)]
pub struct SelfTest {
    route: String,
}

impl SelfTest {
    /// What a parent runs, with the route's name added.
    pub fn command() -> Vec<std::ffi::OsString> {
        std::env::current_exe().map_or(Vec::new(), |program| vec![program.into(), "self-test".into()])
    }

    /// The parent reads the last line: the outcome, or why there is none.
    pub fn execute(self, terminal: &Terminal) -> Result<()> {
        let outcome = self_test_here(&Settings::default(), &self.route);
        terminal.print(&format!("{}\n", outcome.as_deref().unwrap_or_else(|error| error.cause())))?;
        outcome.map(drop)
    }
}
