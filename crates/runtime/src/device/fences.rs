//! Shared events, by which an evaluation waits for the GPU and the GPU for it.

use anekit_apple::{Engine, Event};
use anekit_base::{Error, ErrorKind, Result};

use super::ane::failed;

/// An evaluation starts when `wait` has reached its value. It sets `signal` when it ends, even if it
/// has failed, so that the GPU never waits for ever.
#[derive(Clone, Default)]
pub struct Fences {
    pub wait: Option<(Event, u64)>,
    pub signal: Option<(Event, u64)>,
}

impl Fences {
    pub fn is_empty(&self) -> bool {
        self.wait.is_none() && self.signal.is_none()
    }

    /// Keeps them on the host, for work that the engine cannot fence itself.
    pub fn around(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let outcome =
            self.wait.iter().try_for_each(|(event, value)| wait(event, *value)).and_then(|()| work());
        outcome.and(self.signal.iter().try_for_each(|(event, value)| event.signal(*value).map_err(failed)))
    }
}

fn wait(event: &Event, value: u64) -> Result<()> {
    let patience = Engine::get().map_err(failed)?.timing().evaluate;
    if event.wait(value, patience).map_err(failed)? {
        return Ok(());
    }
    let cause = format!("a shared event did not reach {value} within {patience:?}");
    Err(Error::new(ErrorKind::Timeout, cause, "commit the work that signals it"))
}
