//! The thread through which queued evaluations reach the engine, in order.
//!
//! Where it can, it hands them to the engine's own queue and goes on. One that needs the host around
//! it (a comparison, a copy, e5rt's blocking call) waits for those before it, and runs here.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, LazyLock, Mutex, PoisonError};

use super::binding::EngineBinding;
use super::failed;
use crate::device::{Binding, Completion, Fences, lock};

type Job = (Arc<EngineBinding>, Fences, Completion);

/// Evaluations in the engine's own queue.
static OUTSTANDING: Mutex<usize> = Mutex::new(0);
static DRAINED: Condvar = Condvar::new();

static JOBS: LazyLock<Sender<Job>> = LazyLock::new(|| {
    let (sender, receiver) = channel::<Job>();
    let work = move || {
        let mut last_program = 0;
        for job in receiver {
            // Nobody has measured whether the engine keeps the order between programs.
            let program = Arc::as_ptr(&job.0.program).addr();
            if std::mem::replace(&mut last_program, program) != program {
                drain();
            }
            start(job);
        }
    };
    // If no thread can be started, the receiver is gone and `send` fails.
    let _ = std::thread::Builder::new().name("anekit-submit".into()).spawn(work);
    sender
});

pub fn submit(binding: Arc<EngineBinding>, fences: Fences, done: Completion) {
    if let Err(unsent) = JOBS.send((binding, fences, done)) {
        run_here(unsent.0);
    }
}

fn drain() {
    drop(DRAINED.wait_while(lock(&OUTSTANDING), |count| *count > 0).unwrap_or_else(PoisonError::into_inner));
}

fn start((binding, fences, done): Job) {
    // An error here comes up again in `evaluate`, which reports it with the fences honoured.
    let Ok(Some(attachment)) = binding.ready_to_queue(!fences.is_empty()) else {
        return run_here((binding, fences, done));
    };
    *lock(&OUTSTANDING) += 1;
    let held = (binding, attachment.clone());
    let finish = move |outcome: Result<(), _>| {
        drop(held);
        *lock(&OUTSTANDING) -= 1;
        DRAINED.notify_all();
        done(outcome.map_err(failed));
    };
    attachment.request.enqueue(fences.wait, fences.signal, Box::new(finish));
}

fn run_here((binding, fences, done): Job) {
    drain();
    let outcome = fences.around(|| binding.evaluate());
    drop(binding);
    done(outcome);
}
