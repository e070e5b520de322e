//! The API on an Objective-C runtime: Apple's, or GCC's with the stand-in.

mod e5rt;
mod engine;
mod event;
mod foundation;
mod frameworks;
pub(crate) mod message;
mod model;
mod program;
mod queue;
mod scratch;
#[cfg(target_os = "linux")]
pub mod stand_in;
mod storage;
mod surface_request;
mod threads;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use engine::Engine;
pub use event::Event;
pub use program::{Program, Request};
pub use storage::{HostAccess, Storage};

use crate::{Failure, FailureKind};

fn failed(message: impl Into<String>) -> Failure {
    Failure::new(FailureKind::Failed, message)
}

/// No lock here guards a state that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
