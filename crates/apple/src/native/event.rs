//! A counter that the CPU, the GPU and the engine can all wait for and raise.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use objc2::Message;
use objc2::runtime::AnyObject;

use super::engine::timing;
use super::message::Id;
use super::threads::{self, Owned};
use super::{Engine, failed};
use crate::Failure;
use crate::tables::methods::send;

/// Some 24 days: longer waits overflow in the kernel's arithmetic.
const LONGEST_WAIT: Duration = Duration::from_millis(i32::MAX as u64);

/// An `MTLSharedEvent` or `IOSurfaceSharedEvent`. Clones share it.
#[derive(Clone)]
pub struct Event(Arc<Owned<Id>>);

impl Event {
    /// Retains `event`.
    ///
    /// # Safety
    /// `event` must be an `MTLSharedEvent` or an `IOSurfaceSharedEvent`.
    pub unsafe fn from_raw(event: NonNull<c_void>) -> Result<Event, Failure> {
        Engine::get()?;
        // SAFETY: the caller passes a live event, and shared events are thread-safe.
        let event = Event(Arc::new(unsafe { Owned::new(event.cast::<AnyObject>().as_ref().retain()) }));
        let port = event.call("reading an event's port", |event| match send::event_port(event)? {
            0 => Err(failed("the event has no Mach port")),
            _ => Ok(()),
        });
        port.map(|()| event).map_err(|Failure { kind, message }| {
            let hint = "the engine cannot share an event that Metal's validation layer wraps";
            Failure::new(kind, format!("{message} ({hint})"))
        })
    }

    pub fn value(&self) -> Result<u64, Failure> {
        self.call("reading an event", send::event_value)
    }

    /// Raises the event to `value`, unless it is past it already.
    pub fn signal(&self, value: u64) -> Result<(), Failure> {
        self.call("signalling an event", move |event| match send::event_value(event)? < value {
            true => send::set_event_value(event, value),
            false => Ok(()),
        })
    }

    /// Whether the event reached `value` in time.
    pub fn wait(&self, value: u64, timeout: Duration) -> Result<bool, Failure> {
        let (event, timeout) = (self.clone(), timeout.min(LONGEST_WAIT));
        let milliseconds = timeout.as_micros().div_ceil(1000) as u64;
        threads::call_within("waiting for an event", timeout + timing().evaluate, move || {
            send::wait_for_event(event.object(), value, milliseconds)
        })
    }

    pub(super) fn object(&self) -> &AnyObject {
        &self.0
    }

    fn call<T: Send + 'static>(
        &self,
        what: &'static str,
        work: impl FnOnce(&AnyObject) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let event = self.clone();
        threads::call(what, move || work(event.object()))
    }
}
