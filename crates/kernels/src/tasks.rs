//! Hands out a job's tasks. Each thread works through neighbouring ones, whose memory usually lies together,
//! and then takes from the far end of what the others have left.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The first task in the low half, and the one after the last in the high half.
#[derive(Default)]
#[repr(align(128))]
struct Share(AtomicU64);

#[derive(Default)]
pub struct Tasks(Box<[Share]>);

impl Tasks {
    pub fn new(threads: usize) -> Self {
        Self((0..threads).map(|_| Share::default()).collect())
    }

    /// No thread may be taking tasks meanwhile. The earlier threads get the odd ones.
    pub fn deal(&self, count: usize) {
        let count = u64::from(u32::try_from(count).expect("a task has work worth more than a byte"));
        let edge = |thread: u64| (count * thread).div_ceil(self.0.len() as u64);
        (0..)
            .zip(&self.0)
            .for_each(|(thread, share)| share.0.store(edge(thread) | edge(thread + 1) << 32, Relaxed));
    }

    /// Calls `work` with tasks until none is left.
    pub fn take_all(&self, thread: usize, mut work: impl FnMut(usize)) {
        let ends = |share: u64| (share as u32 as usize, (share >> 32) as usize);
        let has_tasks = |share: u64| ends(share).0 < ends(share).1;
        while let Ok(share) =
            self.0[thread].0.fetch_update(Relaxed, Relaxed, |own| has_tasks(own).then(|| own + 1))
        {
            work(ends(share).0);
        }
        for other in self.0[thread + 1..].iter().chain(&self.0[..thread]) {
            while let Ok(share) =
                other.0.fetch_update(Relaxed, Relaxed, |left| has_tasks(left).then(|| left - (1 << 32)))
            {
                work(ends(share).1 - 1);
            }
        }
    }
}
