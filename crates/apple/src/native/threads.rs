//! The threads that make every call into Apple's code, so that a caller can stop waiting for one.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use objc2::rc::autoreleasepool;

use super::engine::timing;
use super::{failed, lock, message};
use crate::{Failure, FailureKind};

type Job = Box<dyn FnOnce() + Send>;

/// Waking a thread costs a good part of a small evaluation, so both sides poll this long before sleeping.
const POLL: Duration = Duration::from_micros(200);
/// e5rt compiles on the calling thread.
const STACK_BYTES: usize = 16 << 20;

/// The last one in is the first out, as it is the most likely to be still polling.
static IDLE: Mutex<Vec<Sender<Job>>> = Mutex::new(Vec::new());

thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub fn is_worker() -> bool {
    IS_WORKER.get()
}

fn poll<T>(receiver: &Receiver<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match receiver.try_recv() {
            Ok(value) => return Some(value),
            Err(_) if start.elapsed() > POLL => return None,
            Err(_) => thread::yield_now(),
        }
    }
}

fn spawn() -> Result<Sender<Job>, Failure> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let serve = move || {
        IS_WORKER.set(true);
        while let Some(job) = poll(&jobs).or_else(|| jobs.recv().ok()) {
            job();
        }
    };
    let thread = thread::Builder::new().name("anekit-apple".into()).stack_size(STACK_BYTES).spawn(serve);
    thread.map(|_| sender).map_err(|error| failed(format!("cannot start a thread: {error}")))
}

/// Runs `work` here, in an autorelease pool, with exceptions and panics caught.
pub fn guarded<T>(what: &str, work: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    let pooled = || autoreleasepool(|_| message::catch(&what, work)?);
    panic::catch_unwind(AssertUnwindSafe(pooled)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(failed(format!("{what} panicked: {}", text.unwrap_or("no message"))))
    })
}

/// Runs `work` on a worker. Past the deadline the worker is left to it: `work` keeps what it owns until it
/// returns, if ever, and the thread then ends.
pub fn call_within<T: Send + 'static>(
    what: &'static str,
    deadline: Duration,
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    if is_worker() {
        return guarded(what, work);
    }
    let idle = lock(&IDLE).pop();
    let worker = idle.map_or_else(spawn, Ok)?;
    let (reply, answer) = mpsc::sync_channel(1);
    _ = worker.send(Box::new(move || _ = reply.send(guarded(what, work))));
    match poll(&answer).map_or_else(|| answer.recv_timeout(deadline), Ok) {
        Ok(result) => {
            lock(&IDLE).push(worker);
            result
        }
        Err(RecvTimeoutError::Timeout) => Err(timed_out(what, deadline)),
        Err(RecvTimeoutError::Disconnected) => Err(failed(format!("the thread for {what} ended"))),
    }
}

/// [`call_within`] the usual deadline.
pub fn call<T: Send + 'static>(
    what: &'static str,
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    call_within(what, timing().evaluate, work)
}

pub fn timed_out(what: &str, deadline: Duration) -> Failure {
    Failure::new(FailureKind::Timeout, format!("{what} did not finish within {deadline:?}"))
}

/// Apple's objects and handles, which any thread may hold but only a worker releases.
pub struct Owned<T: 'static>(ManuallyDrop<T>);

// SAFETY: promised by the caller of `Owned::new`.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: promised by the caller of `Owned::new`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `value` must be tied to no thread, and its uses through `&T` must be safe at the same time.
    pub unsafe fn new(value: T) -> Self {
        Owned(ManuallyDrop::new(value))
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        /// Leaks its value if no worker takes it.
        struct Parcel<T>(ManuallyDrop<T>);
        // SAFETY: promised by the caller of `Owned::new`.
        unsafe impl<T> Send for Parcel<T> {}
        impl<T> Parcel<T> {
            fn release(self) -> Result<(), Failure> {
                drop(ManuallyDrop::into_inner(self.0));
                Ok(())
            }
        }
        // SAFETY: the field is not used again.
        let parcel = Parcel(ManuallyDrop::new(unsafe { ManuallyDrop::take(&mut self.0) }));
        _ = call("releasing Apple's objects", move || parcel.release());
    }
}
