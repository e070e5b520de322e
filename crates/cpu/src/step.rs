//! The steps of a plan, and the sharing of memory among them.

use anekit_base::Result;
use anekit_ir::Value;
use anekit_kernels::{Format, Layout, Pool, View};
use smallvec::SmallVec;

/// The memory that a tensor lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// Working memory, in fp32.
    Slot(usize),
    Constant(usize),
    Input(usize, Format),
}

#[derive(Clone, Debug)]
pub struct Place {
    pub home: Home,
    pub layout: Layout,
}

impl Place {
    pub fn with(&self, layout: Layout) -> Self {
        Self { home: self.home, layout }
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }
}

pub type Kernel = dyn Fn(&mut Pool, &[View<'_>], &mut [f32]) -> Result<()> + Send + Sync;

pub struct Step {
    pub reads: SmallVec<[Place; 2]>,
    pub action: Action,
}

pub enum Action {
    /// Fills the first `len` floats of a slot.
    Compute { kernel: Box<Kernel>, slot: usize, len: usize },
    /// Shows a dense tensor to the observer.
    Observe(Value),
}

fn slot_of(place: &mut Place) -> Option<&mut usize> {
    match &mut place.home {
        Home::Slot(slot) => Some(slot),
        _ => None,
    }
}

/// Drops the steps that nothing needs, and lets steps reuse the slots of tensors that are dead.
/// Before, each step has its own slot, numbered below `slots`. Returns the length of each new slot.
pub fn share_slots(steps: &mut Vec<Step>, outputs: &mut [Place], slots: usize) -> Vec<usize> {
    let mut readers = vec![0usize; slots];
    outputs.iter_mut().filter_map(slot_of).for_each(|slot| readers[*slot] += 1);
    steps.reverse();
    steps.retain_mut(|step| {
        let needed = !matches!(step.action, Action::Compute { slot, .. } if readers[slot] == 0);
        step.reads.iter_mut().filter_map(slot_of).for_each(|slot| readers[*slot] += usize::from(needed));
        needed
    });
    steps.reverse();

    let (mut renamed, mut lengths, mut free) = (vec![0; slots], Vec::<usize>::new(), Vec::<usize>::new());
    for step in steps {
        if let Action::Compute { slot, len, .. } = &mut step.action {
            // The most recently freed slot that is large enough is likely still in the cache.
            let fitting = free.iter().rposition(|&slot| lengths[slot] >= *len).or(free.len().checked_sub(1));
            let chosen = fitting.map_or(lengths.len(), |position| free.remove(position));
            lengths.resize(lengths.len().max(chosen + 1), 0);
            lengths[chosen] = lengths[chosen].max(*len);
            renamed[std::mem::replace(slot, chosen)] = chosen;
        }
        for slot in step.reads.iter_mut().filter_map(slot_of) {
            readers[*slot] -= 1;
            if readers[*slot] == 0 {
                free.push(renamed[*slot]);
            }
            *slot = renamed[*slot];
        }
    }
    outputs.iter_mut().filter_map(slot_of).for_each(|slot| *slot = renamed[*slot]);
    lengths
}
