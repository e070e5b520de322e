//! Keeps workers off the core of the thread that gives them jobs. Linux, above all in a virtual machine, may
//! wake a worker there and leave it for the whole of a short run, which then takes twice as long.

use std::thread::JoinHandle;

#[cfg(target_os = "linux")]
pub struct Affinity {
    /// The cores that the pool's maker could use.
    allowed: libc::cpu_set_t,
    avoided: Option<usize>,
}

#[cfg(target_os = "linux")]
impl Affinity {
    /// None if the threads have to share cores anyway.
    pub fn new(threads: usize) -> Option<Self> {
        // SAFETY: a set of zeros is valid, and the call writes no more than the size that it is given.
        unsafe {
            let mut allowed: libc::cpu_set_t = std::mem::zeroed();
            let is_known = libc::sched_getaffinity(0, size_of_val(&allowed), &raw mut allowed) == 0;
            (is_known && libc::CPU_COUNT(&allowed) as usize >= threads)
                .then_some(Self { allowed, avoided: None })
        }
    }

    /// Costs a system call only when the caller has moved.
    pub fn keep_away(&mut self, workers: &[JoinHandle<()>]) {
        use std::os::unix::thread::JoinHandleExt;

        // SAFETY: the call has no conditions.
        let Ok(core) = usize::try_from(unsafe { libc::sched_getcpu() }) else { return };
        if core >= 8 * size_of_val(&self.allowed) || self.avoided.replace(core) == Some(core) {
            return;
        }
        let mut others = self.allowed;
        // SAFETY: the set has a bit for the core, and a thread's id is valid until its handle is joined.
        unsafe {
            libc::CPU_CLR(core, &mut others);
            for worker in workers {
                // A refusal costs only speed.
                libc::pthread_setaffinity_np(
                    worker.as_pthread_t() as _,
                    size_of_val(&others),
                    &raw const others,
                );
            }
        }
    }
}

/// Other systems place threads as they like.
#[cfg(not(target_os = "linux"))]
pub enum Affinity {}

#[cfg(not(target_os = "linux"))]
impl Affinity {
    pub fn new(_threads: usize) -> Option<Self> {
        None
    }

    pub fn keep_away(&mut self, _workers: &[JoinHandle<()>]) {}
}
