//! A planned graph, and the threads and memory that it runs on.

use anekit_base::{Error, ErrorKind, Result};
use anekit_ir::{Graph, Value};
use anekit_kernels::{Elements, Floats, Format, Pool, View};
use bytes::Bytes;
use smallvec::SmallVec;

use crate::plan;
use crate::step::{Action, Home, Place, Step};
use crate::{Mode, PortLayout};

/// Sees each input and each result of a node, in order, as dense values.
pub type Observer<'a> = dyn FnMut(Value, &[f32]) + 'a;

/// Threads and working memory. Executables that take turns can share one.
pub struct Machine {
    pool: Pool,
    slots: Vec<Floats>,
}

impl Machine {
    pub fn new(threads: usize) -> Self {
        Self { pool: Pool::new(threads), slots: Vec::new() }
    }

    pub fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }

    /// Gets the memory for `executable` now, so that its first run is as fast as any.
    pub fn prepare(&mut self, executable: &Executable) -> Result<()> {
        self.make_room(&executable.slot_lengths)
    }

    fn make_room(&mut self, lengths: &[usize]) -> Result<()> {
        self.slots.resize_with(self.slots.len().max(lengths.len()), Floats::default);
        self.slots
            .iter_mut()
            .zip(lengths)
            .try_for_each(|(slot, &len)| slot.try_grow(len).map_err(|_| no_room(len)))
    }
}

pub(crate) fn no_room(floats: usize) -> Error {
    Error::new(
        ErrorKind::System,
        format!("there is not enough memory for a tensor of {} MB", floats.saturating_mul(4) >> 20),
        "use smaller shapes, or a machine with more memory",
    )
}

/// Ports are in the graph's order, each laid out as [`PortLayout::padded`].
pub struct Executable {
    pub(crate) steps: Vec<Step>,
    pub(crate) constants: Vec<(Format, Bytes)>,
    pub(crate) slot_lengths: Vec<usize>,
    pub(crate) inputs: Vec<PortLayout>,
    pub(crate) outputs: Vec<PortLayout>,
    /// For each output, its dense values in a slot, and then the limbs of large integers.
    pub(crate) results: Vec<Place>,
}

impl Executable {
    pub fn new(graph: &Graph, mode: Mode) -> Result<Self> {
        plan::plan(graph, mode, false)
    }

    /// An executable that shows every value to the observer given to [`Executable::run`].
    pub fn observed(graph: &Graph, mode: Mode) -> Result<Self> {
        plan::plan(graph, mode, true)
    }

    /// Computes the outputs and leaves them in `machine`, for [`Executable::store`]. An output's
    /// buffer may therefore be an input's too.
    pub fn run(&self, machine: &mut Machine, inputs: &[&[u8]], observer: &mut Observer<'_>) -> Result<()> {
        let lengths = self.inputs.iter().map(PortLayout::byte_len);
        assert!(
            inputs.len() == self.inputs.len() && inputs.iter().zip(lengths).all(|(a, len)| a.len() >= len)
        );
        machine.make_room(&self.slot_lengths)?;
        let Machine { pool, slots } = machine;
        for step in &self.steps {
            match &step.action {
                Action::Compute { kernel, slot, len } => {
                    let mut out = std::mem::take(&mut slots[*slot]);
                    // Filled in place: collecting would copy all of it.
                    let mut views = SmallVec::<[View<'_>; 64]>::new();
                    step.reads
                        .iter()
                        .for_each(|place| views.push(view(place, slots, &self.constants, inputs)));
                    let outcome = kernel(pool, &views, &mut out[..*len]);
                    drop(views);
                    slots[*slot] = out;
                    outcome?;
                }
                Action::Observe(value) => observer(*value, dense(&step.reads[0], slots)),
            }
        }
        Ok(())
    }

    /// An output of the last run on `machine`, before it is rounded to its type.
    pub fn result<'m>(&self, machine: &'m Machine, output: usize) -> &'m [f32] {
        &dense(&self.results[output], &machine.slots)
            [..self.outputs[output].rows * self.outputs[output].width]
    }

    /// Writes an output of the last run on `machine`, with its rows `row_bytes` apart.
    pub fn store(&self, machine: &mut Machine, output: usize, row_bytes: usize, buffer: &mut [u8]) {
        const TASK_ELEMENTS: usize = 1 << 15;
        let layout = PortLayout { row_bytes, ..self.outputs[output] };
        let (values, rows) =
            (dense(&self.results[output], &machine.slots), TASK_ELEMENTS.div_ceil(layout.width));
        let (count, size) = (layout.rows * layout.width, layout.element_bytes());
        if values.len() > count {
            for at in 0..count {
                let value = plan::joined(layout.dtype, values[count..].chunks(count), at);
                buffer[layout.span(at / layout.width, at % layout.width, 1)]
                    .copy_from_slice(&value.to_le_bytes()[..size]);
            }
            return;
        }
        let tasks = values.chunks(rows * layout.width).zip(buffer.chunks_mut(rows * row_bytes));
        machine.pool.each(tasks, |_, (values, bytes)| {
            for (row, values) in values.chunks_exact(layout.width).enumerate() {
                layout.encode(values, &mut bytes[layout.span(row, 0, layout.width)]);
            }
        });
    }
}

pub(crate) fn view<'a>(
    place: &'a Place,
    slots: &'a [Floats],
    constants: &'a [(Format, Bytes)],
    inputs: &[&'a [u8]],
) -> View<'a> {
    let elements = match place.home {
        Home::Slot(slot) => Elements::from(&*slots[slot]),
        Home::Constant(index) => Elements { format: constants[index].0, bytes: &constants[index].1 },
        Home::Input(index, format) => Elements { format, bytes: inputs[index] },
    };
    View::new(elements, &place.layout)
}

fn dense<'a>(place: &Place, slots: &'a [Floats]) -> &'a [f32] {
    let Home::Slot(slot) = place.home else { unreachable!("the planner puts what is read whole in a slot") };
    &slots[slot][place.layout.offset..][..place.layout.count()]
}
