//! The `cpu` and `sim` devices: one executor with two kinds of arithmetic.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};

use anekit_base::{Error, ErrorKind, Result};
use anekit_compiler::{Chip, Effect, Rule, findings};
use anekit_cpu::{Executable, Machine, Mode, Observer, Quirks};
use anekit_formats::mil::{self, WeightFiles};
use anekit_ir::{Graph, Port};
use smallvec::SmallVec;

use super::{
    Binding, Buffer, Compiled, Completion, Device, Memory, PortInfo, PortLayout, Program, Source, lock,
};
use crate::calibration::{GraphRecorder, Recorder};
use crate::overflow;

/// What the processor's devices share: its threads, and each weight file's one mapping.
struct Resources {
    machine: Mutex<Machine>,
    weights: WeightFiles,
    /// The thread that works off queued evaluations ends when this is dropped.
    queue: OnceLock<Sender<(Arc<Bound>, Completion)>>,
}

#[derive(Clone)]
pub struct Processor {
    resources: Arc<Resources>,
    chip: Option<Chip>,
    recorder: Option<Recorder>,
}

pub fn mode_of(chip: Option<Chip>) -> Mode {
    let Some(chip) = chip else { return Mode::Float };
    Mode::Chip(Quirks {
        slice_overflows: Rule::SLICE_WIDTH_OVERFLOW.applies_to(chip),
        int8_product_overflows: Rule::INT8_ACTIVATION_RANGE.applies_to(chip),
        softplus_cliff: Rule::SOFTPLUS_RANGE.applies_to(chip),
        round_overshoots: Rule::ROUND_RANGE.applies_to(chip),
        rounding_drops_scale: Rule::ROUND_SCALE_DROPPED.applies_to(chip),
        ignores_attention_mask: Rule::SDPA_MASK.applies_to(chip),
        sum_ties_away: chip.generation() >= 2,
    })
}

impl Processor {
    /// The `cpu` device.
    pub fn new(threads: usize) -> Self {
        let machine = Mutex::new(Machine::new(threads));
        let resources = Resources { machine, weights: WeightFiles::default(), queue: OnceLock::new() };
        Self { resources: Arc::new(resources), chip: None, recorder: None }
    }

    /// The `sim` device, on the same threads.
    pub fn simulating(&self, chip: Chip) -> Self {
        Self { chip: Some(chip), ..self.clone() }
    }

    pub(crate) fn recording(&self, recorder: Recorder) -> Self {
        Self { recorder: Some(recorder), ..self.clone() }
    }

    pub fn graph(&self, source: &Source) -> Result<Arc<Graph>> {
        match source {
            Source::File(path, function) => {
                Ok(Arc::new(mil::read(path, function.as_deref(), &self.resources.weights)?))
            }
            Source::Graph(graph) => Ok(graph.clone()),
        }
    }

    /// Runs `executable` on buffers given in its graph's order, then lets `finish` take the outputs.
    pub(crate) fn run(
        &self,
        executable: &Executable,
        inputs: &[Buffer],
        observer: &mut Observer<'_>,
        finish: impl FnOnce(&Machine) -> Result<()>,
    ) -> Result<()> {
        let mut machine = lock(&self.resources.machine);
        {
            let memories: SmallVec<[_; 16]> = inputs.iter().map(Buffer::for_device).collect();
            let bytes: SmallVec<[&[u8]; 16]> = memories.iter().map(|memory| memory.bytes()).collect();
            executable.run(&mut machine, &bytes, observer)?;
        }
        finish(&machine)
    }
}

impl Device for Processor {
    fn name(&self) -> String {
        self.chip.map_or("cpu".into(), |chip| format!("sim:{chip}"))
    }

    fn chip(&self) -> Option<Chip> {
        self.chip
    }

    fn compile(&self, source: &Source, peak: Option<&str>) -> Result<Box<dyn Compiled>> {
        let graph = self.graph(source)?;
        if let Some(chip) = self.chip
            && let Some(finding) =
                findings(&graph, chip).find(|finding| finding.rule.effect == Effect::Refused)
        {
            let remedy =
                format!("{}; anekit does that itself unless the program is run as is", finding.rule.fix);
            return Err(Error::new(ErrorKind::Refused, finding.describe(&graph, chip), remedy));
        }
        Ok(Box::new(Accepted { device: self.clone(), graph, peak: peak.map(str::to_owned) }))
    }

    fn allocate(&self, layout: &PortLayout) -> Result<Box<dyn Memory>> {
        let lines = bytemuck::allocation::try_zeroed_slice_box(layout.byte_len() + 63).map_err(|()| {
            let cause = format!("there is not enough memory for a buffer of {} MB", layout.byte_len() >> 20);
            Error::new(ErrorKind::System, cause, "use a shorter context or smaller shapes")
        })?;
        Ok(Box::new(Heap(lines)))
    }
}

/// Has spare bytes, so that its contents can start on a cache line.
struct Heap(Box<[u8]>);

impl Memory for Heap {
    fn bytes(&self) -> &[u8] {
        &self.0[self.0.as_ptr().addr().wrapping_neg() % 64..]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        let start = self.0.as_ptr().addr().wrapping_neg() % 64;
        &mut self.0[start..]
    }
}

struct Accepted {
    device: Processor,
    graph: Arc<Graph>,
    peak: Option<String>,
}

impl Compiled for Accepted {
    fn load(&self) -> Result<Arc<dyn Program>> {
        let (graph, mode) = (&self.graph, mode_of(self.device.chip));
        let recorded = self.device.recorder.as_ref().map(|recorder| recorder.for_graph(graph));
        let executable = if recorded.is_some() {
            Executable::observed(graph, mode)
        } else {
            Executable::new(graph, mode)
        }?;
        let sorted = |ports: &[Port]| {
            let mut order: Vec<usize> = (0..ports.len()).collect();
            order.sort_by_key(|&position| &ports[position].name);
            let info = |&position: &usize| {
                let (name, ty) = (ports[position].name.clone(), graph.ty(ports[position].value).clone());
                PortInfo { name, layout: PortLayout::padded(&ty), ty }
            };
            Ports { infos: order.iter().map(info).collect(), positions: order }
        };
        let (inputs, outputs) = (sorted(graph.inputs()), sorted(graph.outputs()));
        Ok(Arc::new(Planned {
            device: self.device.clone(),
            executable,
            inputs,
            outputs,
            peak: self.peak.clone(),
            recorded,
        }))
    }
}

/// Ports sorted by name, with their positions in the graph.
struct Ports {
    infos: Vec<PortInfo>,
    positions: Vec<usize>,
}

struct Planned {
    device: Processor,
    executable: Executable,
    inputs: Ports,
    outputs: Ports,
    peak: Option<String>,
    recorded: Option<GraphRecorder>,
}

impl Program for Planned {
    fn inputs(&self) -> &[PortInfo] {
        &self.inputs.infos
    }

    fn outputs(&self) -> &[PortInfo] {
        &self.outputs.infos
    }

    fn bind(self: Arc<Self>, inputs: &[Buffer], outputs: &[Buffer]) -> Result<Arc<dyn Binding>> {
        let mut inputs: Vec<(usize, Buffer)> =
            self.inputs.positions.iter().copied().zip(inputs.iter().cloned()).collect();
        inputs.sort_by_key(|(position, _)| *position);
        let inputs = inputs.into_iter().map(|(_, buffer)| buffer).collect();
        Ok(Arc::new(Bound { program: self, inputs, outputs: outputs.to_vec() }))
    }
}

struct Bound {
    program: Arc<Planned>,
    /// In the graph's order.
    inputs: Vec<Buffer>,
    outputs: Vec<Buffer>,
}

impl Binding for Bound {
    fn evaluate(&self) -> Result<()> {
        let Planned { device, executable, outputs, peak, recorded, .. } = &*self.program;
        let mut observer =
            |value, values: &[f32]| recorded.iter().for_each(|recorded| recorded.record(value, values));
        device.run(executable, &self.inputs, &mut observer, |machine| {
            for ((info, &position), buffer) in outputs.infos.iter().zip(&outputs.positions).zip(&self.outputs)
            {
                // The chip's results are fp16 already. In fp32, the port is the first place to overflow.
                if device.chip.is_none()
                    && peak.as_ref() != Some(&info.name)
                    && let Some(value) = executable.overflowing(machine, position)
                {
                    return Err(overflow::in_output(&info.name, value));
                }
                executable.store(machine, position, buffer.for_device_mut().bytes_mut())?;
            }
            Ok(())
        })
    }

    fn enqueue(self: Arc<Self>, done: Completion) {
        let queue = self.program.device.resources.queue.get_or_init(|| {
            let (sender, receiver) = channel::<(Arc<Bound>, Completion)>();
            let work = move || receiver.into_iter().for_each(|(bound, done)| done(bound.evaluate()));
            // If no thread can be started, the receiver is gone and `send` fails.
            let _ = std::thread::Builder::new().name("anekit-queue".into()).spawn(work);
            sender
        });
        if let Err(unsent) = queue.send((self.clone(), done)) {
            unsent.0.1(self.evaluate());
        }
    }
}
