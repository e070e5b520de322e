//! Errors, progress events and file reading shared by anekit's crates.

mod error;
mod event;
pub mod files;
mod lines;

pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Reporter};
pub use lines::Lines;
