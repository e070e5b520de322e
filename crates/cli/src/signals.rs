//! Signals as requests to stop: at once, after a step of training, or a reply.
//!
//! Only [`tidy_up_when_stopped`] ends the process. A command that has something to finish first takes a
//! signal away from it for a while, and listens for itself.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::{io, mem, ptr, thread};

use anekit::{Error, ErrorKind, Result};
use anekit_base::staging;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};
use signal_hook::{flag, iterator, low_level};

/// Those that let training save. `mpirun` passes SIGUSR1 on, and unlike the others does not follow it with a kill.
const STOPPING: [i32; 3] = [SIGINT, SIGTERM, SIGUSR1];

/// By signal: whether it ends the process.
static AT_ONCE: LazyLock<[Arc<AtomicBool>; 32]> =
    LazyLock::new(|| std::array::from_fn(|_| Arc::new(true.into())));

pub fn end_at_once(signal: i32, at_once: bool) {
    AT_ONCE[signal as usize].store(at_once, SeqCst);
}

/// From now on a signal removes what is half written before it ends the process. One that the parent
/// has had ignored, as `nohup` does and a script's `&`, never ends it.
#[allow(unsafe_code)]
pub fn tidy_up_when_stopped() -> Result<()> {
    static ENDING: AtomicI32 = AtomicI32::new(0);
    let is_heeded = |&signal: &i32| action_of(signal).sa_sigaction != libc::SIG_IGN;
    let heeded: Vec<i32> = STOPPING.into_iter().chain([SIGHUP]).filter(is_heeded).collect();
    for &signal in &heeded {
        // The handler decides, since the thread may wake only after the work that the signal was meant for.
        let at_once = AT_ONCE[signal as usize].clone();
        let decide = move || {
            if at_once.load(SeqCst) {
                ENDING.store(signal, SeqCst);
            }
        };
        // SAFETY: it uses only atomics, as a signal handler may.
        unsafe { low_level::register(signal, decide) }.map_err(cannot_listen)?;
    }
    let mut signals = iterator::Signals::new(heeded).map_err(cannot_listen)?;
    let listen = move || {
        while ENDING.load(SeqCst) == 0 {
            signals.wait().for_each(drop);
        }
        staging::abandon();
        anekit_apple::remove_temporary_folders();
        // All of these signals are known to it, and end the process.
        let _ = low_level::emulate_default_handler(ENDING.load(SeqCst));
    };
    thread::Builder::new().stack_size(1 << 18).spawn(listen).map(drop).map_err(cannot_listen)
}

#[allow(unsafe_code)]
fn action_of(signal: i32) -> libc::sigaction {
    // SAFETY: zeros are a valid action, and with no new one the call only writes the present one.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action);
        action
    }
}

/// Runs `set_up`, and undoes whatever that does to the handling of Ctrl-C.
#[allow(unsafe_code)]
pub fn keeping_ctrl_c<T>(set_up: impl FnOnce() -> T) -> T {
    let (action, result) = (action_of(SIGINT), set_up());
    // SAFETY: this is the action that the signal had.
    unsafe { libc::sigaction(SIGINT, &raw const action, ptr::null_mut()) };
    result
}

/// Those that end training after its present step.
pub struct Signals {
    received: Arc<AtomicUsize>,
}

impl Signals {
    /// Until [`Signals::defer`] there is nothing to save, so the signals end the process.
    pub fn install() -> Result<Self> {
        let signals = Self { received: Arc::default() };
        signals.register().map_err(cannot_listen)?;
        Ok(signals)
    }

    fn register(&self) -> io::Result<()> {
        for signal in STOPPING {
            flag::register_usize(signal, self.received.clone(), signal as usize)?;
        }
        // Only Ctrl-C insists by coming twice: launchers send SIGTERM to a process and again to its group.
        flag::register(SIGINT, AT_ONCE[SIGINT as usize].clone())?;
        // With a handler, a limit on file size is an error of the write and not the end of the process.
        flag::register(SIGXFSZ, Arc::default()).map(drop)
    }

    pub fn defer(&self) {
        if self.received().is_none() {
            STOPPING.into_iter().for_each(|signal| end_at_once(signal, false));
        }
    }

    pub fn received(&self) -> Option<u8> {
        Some(self.received.load(SeqCst) as u8).filter(|&signal| signal != 0)
    }
}

/// Ctrl-C, which stops a piece of work however often it comes, and at other times ends the process.
pub struct Interrupt {
    has_come: Arc<AtomicBool>,
}

impl Interrupt {
    pub fn install() -> Result<Self> {
        let has_come = Arc::<AtomicBool>::default();
        flag::register(SIGINT, has_come.clone()).map_err(cannot_listen)?;
        Ok(Self { has_come })
    }

    pub fn catch<T>(&self, work: impl FnOnce() -> T) -> T {
        self.has_come.store(false, SeqCst);
        end_at_once(SIGINT, false);
        let result = work();
        end_at_once(SIGINT, true);
        result
    }

    /// Whether it came during the latest [`Interrupt::catch`].
    pub fn has_come(&self) -> bool {
        self.has_come.load(SeqCst)
    }

    /// [`Interrupt::has_come`], for the work to ask.
    pub fn condition(&self) -> impl Fn() -> bool + use<> {
        let has_come = self.has_come.clone();
        move || has_come.load(SeqCst)
    }
}

fn cannot_listen(error: io::Error) -> Error {
    Error::new(ErrorKind::System, format!("cannot listen for Ctrl-C: {error}"), "try again")
}
