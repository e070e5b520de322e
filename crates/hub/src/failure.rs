//! Which failures are worth another try, and how many.

use std::thread;
use std::time::Duration;

use anekit_base::{Error, ErrorKind, Result};

pub(crate) enum Failure {
    /// A dropped connection.
    Transient(Error),
    /// The server answers, but not now. It may say how long to wait.
    Busy(Error, Option<Duration>),
    Permanent(Error),
}

impl Failure {
    pub fn into_error(self) -> Error {
        let (Self::Transient(error) | Self::Busy(error, _) | Self::Permanent(error)) = self;
        error
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

pub(crate) fn network(cause: impl Into<String>, remedy: &str) -> Error {
    Error::new(ErrorKind::Network, cause, remedy)
}

const PAUSES_MS: [u64; 3] = [100, 400, 1500];
/// The Hub counts requests over five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Repeats `attempt` after transient failures. The count starts again whenever `progress` reaches
/// a new high, so a long download survives any number of drops as long as it advances.
pub(crate) fn retry<T>(
    progress: impl Fn() -> u64,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let mut furthest = progress();
    let mut pauses = PAUSES_MS.iter();
    loop {
        let (error, asked) = match attempt() {
            Err(Failure::Transient(error)) => (error, None),
            Err(Failure::Busy(error, asked)) if asked <= Some(LONGEST_PAUSE) => (error, asked),
            outcome => return outcome.map_err(Failure::into_error),
        };
        let reached = progress();
        if reached > furthest {
            furthest = reached;
            pauses = PAUSES_MS.iter();
        }
        thread::sleep(Duration::from_millis(*pauses.next().ok_or(error)?).max(asked.unwrap_or_default()));
    }
}
