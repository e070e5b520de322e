//! What each fuzz target does with its input. An error is a fine answer, unless it calls itself a bug.

#[cfg(feature = "checkpoints")]
mod checkpoints;
mod compiled;
mod folder;
mod formats;
#[cfg(feature = "checkpoints")]
mod inputs;

use anekit_base::{ErrorKind, Result};

#[cfg(feature = "checkpoints")]
pub use self::checkpoints::{checkpoint, gguf};
pub use self::compiled::{e5, hwx, macho};
pub use self::formats::{blob, coreai, coreml, mil, onnx};
#[cfg(feature = "checkpoints")]
pub use self::inputs::{data, media};

#[track_caller]
fn accepted<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert_ne!(error.kind(), ErrorKind::Internal, "{error}")).ok()
}
