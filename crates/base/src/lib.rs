//! Errors, progress events, file reading and plots, shared by anekit's crates.

mod error;
mod event;
pub mod files;
pub mod folders;
pub mod limits;
mod lines;
mod mapping;
pub mod plot;
pub mod staging;

pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Reporter};
pub use lines::Lines;
