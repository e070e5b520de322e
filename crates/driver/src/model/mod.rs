//! Runs one function of a model or a compiled folder on named tensors.

mod answer;
mod lowering;
mod shaped;
mod staged;

use std::path::Path;
use std::time::Duration;

use anekit_base::{Error, Result};
use anekit_compiler::PortSpec;
use anekit_formats::{Classes, Interface, ModelFile, ReadOptions, Signature};
use anekit_ir::{Graph, Tensor};
use anekit_runtime::device::Devices;
use anekit_runtime::folder::CompiledFolder;
use anekit_runtime::{BoundPort, Settings};

use self::shaped::Shaped;
use self::staged::Staged;
use crate::compilation::interface_of;
use crate::feed::{Surface, is_hidden};
use crate::rounds::{check_shareable, held};
use crate::source_model::MAIN;
use crate::trace::Reading;
use crate::{GuardedCall, Summary, conform};

/// The programs of earlier shapes are kept while their copies of the weights take no more than this.
const MOST_EARLIER_BYTES: usize = 1 << 30;
const MOST_EARLIER_SHAPES: usize = 16;

/// What one run gave.
pub struct Answer {
    pub outputs: Vec<Tensor>,
    /// On the device that answered.
    pub elapsed: Duration,
    /// Against fp32, if it is known.
    pub output_error: Option<f64>,
    /// Whether the host answered, because the engine was wrong.
    pub ran_in_fp32: bool,
}

pub struct Model {
    origin: Origin,
    variant: Variant,
    /// The most recently used is last.
    earlier: Vec<Variant>,
    /// The state while no programs hold it. Where it names none, a state is zeros.
    parked: Vec<(String, Tensor)>,
    /// Each has its own random numbers.
    calls: u64,
}

/// What it takes to read the model again for other shapes.
struct Origin {
    name: String,
    file: Option<ModelFile>,
    options: ReadOptions,
    signature: Signature,
    as_is: bool,
    devices: Devices,
    settings: Settings,
}

/// The model for one choice of its inputs' shapes.
struct Variant {
    surface: Surface,
    body: Body,
    /// How many like it may be held.
    kept: usize,
}

enum Body {
    Whole(Box<Shaped>),
    Staged(Box<Staged>),
}

impl Model {
    /// Flexible inputs start in the shapes of `example`, and stay flexible. With `as_is` the program goes to the
    /// device with no rewriting.
    pub fn of_file(
        path: &Path,
        options: &ReadOptions,
        example: &[(String, Tensor)],
        as_is: bool,
        settings: &Settings,
    ) -> Result<Self> {
        refuse_quantization(settings)?;
        Self::of_decoded(ModelFile::open(path)?, options, example, as_is, settings)
    }

    /// As [`Model::of_file`]. If the settings quantize, each shape is quantized for its first inputs.
    pub fn of_decoded(
        file: ModelFile,
        options: &ReadOptions,
        example: &[(String, Tensor)],
        as_is: bool,
        settings: &Settings,
    ) -> Result<Self> {
        let reading = Reading::new(&file, options, example, settings)?;
        let origin =
            Origin::new(file.path.display().to_string(), as_is, settings.open_devices(None)?, settings);
        let origin = Origin {
            file: Some(file),
            options: options.clone(),
            signature: reading.signature.clone(),
            ..origin
        };
        Ok(Self::new(Variant::of(reading, &origin)?, origin))
    }

    pub fn of_folder(
        folder: &CompiledFolder,
        options: &ReadOptions,
        as_is: bool,
        settings: &Settings,
    ) -> Result<Self> {
        refuse_quantization(settings)?;
        let (path, function) = (&folder.path, options.function.as_deref());
        let devices = settings.open_devices(Some(folder.plan.chip))?;
        let shaped = Shaped::of_folder(folder, function.unwrap_or(MAIN), &devices, (as_is, settings))?;
        let variant = Variant::whole(shaped, &interface_of(folder)?);
        let inputs = &variant.surface.inputs;
        let is_compiled = |(name, shape): &&(String, Vec<usize>)| {
            inputs.iter().any(|input| input.name == *name && input.shape == *shape)
        };
        if let Some((name, shape)) = options.shapes.iter().find(|chosen| !is_compiled(chosen)) {
            let cause =
                format!("{} was not compiled for an input `{name}` of shape {shape:?}", path.display());
            return Err(Error::invalid(cause, "give the option `shape` when compiling"));
        }
        let mut origin = Origin::new(path.display().to_string(), false, devices, settings);
        origin.signature.inputs = inputs.iter().map(|input| input.name.clone()).collect();
        Ok(Self::new(variant, origin))
    }

    fn new(variant: Variant, origin: Origin) -> Self {
        Self { origin, variant, earlier: Vec::new(), parked: Vec::new(), calls: 0 }
    }

    /// A graph in memory has no flexible inputs, so it is never read again.
    pub fn from_graph(graph: Graph, as_is: bool, settings: &Settings) -> Result<Self> {
        refuse_quantization(settings)?;
        if graph.outputs().is_empty() {
            return Err(Error::invalid("the graph has no outputs", "name a result with `Graph::output`"));
        }
        let origin = Origin::new("a graph".into(), as_is, settings.open_devices(None)?, settings);
        Ok(Self::new(
            Variant::whole(Shaped::new(graph.into(), None, &origin)?, &Interface::default()),
            origin,
        ))
    }

    pub fn device(&self) -> String {
        self.origin.devices.engine.name()
    }

    pub fn inputs(&self) -> &[PortSpec] {
        &self.variant.surface.inputs
    }

    /// Where they depend on values, those of the last run.
    pub fn outputs(&self) -> &[PortSpec] {
        &self.variant.surface.outputs
    }

    pub fn states(&self) -> &[PortSpec] {
        &self.variant.surface.states
    }

    pub fn classes(&self) -> Option<&Classes> {
        self.variant.surface.interface.classes.as_ref()
    }

    /// Of the present plan, with the error on its samples.
    pub fn summary(&self) -> Summary {
        match &self.variant.body {
            Body::Whole(shaped) => shaped.summary(),
            Body::Staged(staged) => staged.summary(),
        }
    }

    /// A model that was loaded from its source is compiled for its first inputs, and again for any that this
    /// plan does not suit.
    pub fn run(&mut self, given: &[(String, Tensor)]) -> Result<Answer> {
        let given = self.origin.signature.arrange(given);
        self.follow_shapes(&given)?;
        let feed =
            self.variant.surface.feed(&given, self.takes_nan(), [self.origin.settings.seed, self.calls])?;
        self.calls += 1;
        let Variant { surface, body, .. } = &mut self.variant;
        let shaped = match body {
            Body::Staged(staged) => return staged.run(feed, &mut self.parked, surface, &self.origin),
            Body::Whole(shaped) => shaped,
        };
        let answer = shaped.run(&feed.tensors(&shaped.ports.inputs), &self.parked, &self.origin)?;
        let names = shaped.ports.outputs.iter().map(|port| port.name.as_str());
        let outputs = surface.shown(names.zip(answer.outputs).collect());
        let outputs = outputs.inspect_err(|_| {
            shaped.running.iter_mut().for_each(|running| running.rounds.exchange_states())
        })?;
        Ok(Answer { outputs, ..answer })
    }

    /// Moves to other programs if a flexible input comes in another shape.
    fn follow_shapes(&mut self, given: &[(String, Tensor)]) -> Result<()> {
        let Origin { signature, options, file, settings, .. } = &self.origin;
        let shapes = signature.fix_shapes(options, given).shapes;
        let fits = |variant: &Variant| {
            let fits = |input: &PortSpec| {
                shapes.iter().all(|(name, shape)| input.name != *name || input.shape == *shape)
            };
            variant.surface.inputs.iter().all(fits)
        };
        let Some(file) = file.as_ref().filter(|_| !fits(&self.variant)) else { return Ok(()) };
        let variant = match self.earlier.iter().position(fits) {
            Some(position) => self.earlier.remove(position),
            None => Variant::of(Reading::new(file, options, given, settings)?, &self.origin)?,
        };
        let (state, kept) = (self.state()?, variant.kept);
        self.earlier.push(std::mem::replace(&mut self.variant, variant));
        self.earlier.drain(..self.earlier.len().saturating_sub(kept));
        self.set_state(state)
    }

    /// The programs, if they hold the state.
    fn running(&self) -> Option<&answer::Running> {
        if let Body::Whole(shaped) = &self.variant.body { shaped.running.as_ref() } else { None }
    }

    pub fn has_state(&self) -> bool {
        !self.states().is_empty()
    }

    /// A state that it does not name is zeros.
    pub fn state(&self) -> Result<Vec<(String, Tensor)>> {
        self.running().map_or_else(|| Ok(self.parked.clone()), |running| running.rounds.state())
    }

    pub fn reset_state(&mut self) -> Result<()> {
        self.set_state(Vec::new())
    }

    /// Takes what [`Model::state`] gave.
    pub fn set_state(&mut self, state: Vec<(String, Tensor)>) -> Result<()> {
        self.parked = state;
        self.running().map_or(Ok(()), |running| running.rounds.set_state(&self.parked))
    }

    fn state_named(&self, name: &str) -> Result<&PortSpec> {
        self.states().iter().find(|own| own.name == name).ok_or_else(|| {
            let names = Vec::from_iter(self.states().iter().map(|own| format!("`{}`", own.name)));
            let remedy = if names.is_empty() {
                "the model has none".into()
            } else {
                format!("the model has {}", names.join(", "))
            };
            Error::invalid(format!("there is no state `{name}`"), remedy)
        })
    }

    pub fn read_state(&self, name: &str) -> Result<Tensor> {
        Ok(held(&self.state()?, self.state_named(name)?))
    }

    pub fn write_state(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        let tensor = conform(
            std::slice::from_ref(self.state_named(name)?),
            &[(name.into(), tensor)],
            self.takes_nan(),
        )?
        .remove(0);
        let others = self.state()?.into_iter().filter(|(own, _)| own != name);
        self.set_state(others.chain([(name.into(), tensor)]).collect())
    }

    /// Another call of the loaded programs, with buffers of its own but for the `shared` ones. A source
    /// that has not run yet is compiled without scaling.
    pub fn call(&mut self, shared: &[(&str, &BoundPort)]) -> Result<GuardedCall> {
        let refusal = |what: &str| {
            Err(Error::unsupported(
                format!("requests on a model {what} are not implemented"),
                "use `Model::run`",
            ))
        };
        let shaped = match &mut self.variant.body {
            Body::Whole(shaped) if !shaped.ports.states.is_empty() => return refusal("with state"),
            Body::Whole(shaped) if shaped.ports.inputs.iter().any(|port| is_hidden(&port.name)) => {
                return refusal("with random ops");
            }
            Body::Whole(shaped) if shaped.ports.outputs.iter().all(|port| !is_hidden(&port.name)) => shaped,
            _ => return refusal("whose shapes or branches depend on its values"),
        };
        let (running, _) = shaped.started(None, &[], &self.origin)?;
        let own = &running.rounds.call;
        shared.iter().try_for_each(|(name, given)| check_shareable(&own.port(name)?.spec, &given.spec))?;
        let buffers: Vec<_> = shared.iter().map(|(name, port)| (*name, &port.buffer)).collect();
        Ok(GuardedCall::new(own.session.load(&own.function, &buffers)?, running.guard.clone()))
    }

    /// Whether inputs may hold NaN.
    pub fn takes_nan(&self) -> bool {
        self.origin.as_is || self.origin.devices.engine.chip().is_none()
    }
}

impl Origin {
    fn new(name: String, as_is: bool, devices: Devices, settings: &Settings) -> Self {
        let (options, signature) = Default::default();
        Self { name, file: None, options, signature, as_is, devices, settings: settings.clone() }
    }

    /// Whether graphs are lowered for a chip.
    fn compiles(&self) -> bool {
        !self.as_is && self.devices.engine.chip().is_some()
    }
}

impl Variant {
    fn whole(shaped: Shaped, interface: &Interface) -> Self {
        Self { surface: shaped.ports.surface(interface), body: Body::Whole(shaped.into()), kept: 1 }
    }

    fn of(mut reading: Reading, origin: &Origin) -> Result<Self> {
        match reading.graph.take().filter(|graph| !graph.outputs().is_empty()) {
            Some(graph) => {
                let (kept, signature) = (programs_to_keep(&graph), &reading.signature);
                Ok(Self {
                    kept,
                    ..Self::whole(Shaped::new(graph.into(), Some(signature), origin)?, &signature.interface)
                })
            }
            // Each holds the programs of several traces.
            None => Ok(Self {
                surface: reading.surface.clone(),
                body: Body::Staged(Staged::new(reading).into()),
                kept: 1,
            }),
        }
    }
}

fn programs_to_keep(graph: &Graph) -> usize {
    let bytes: usize = graph.constants_from(0).map(|constant| constant.ty().byte_len()).sum();
    (MOST_EARLIER_BYTES / bytes.max(1)).clamp(1, MOST_EARLIER_SHAPES)
}

fn refuse_quantization(settings: &Settings) -> Result<()> {
    let refusal = |form| {
        let remedy =
            format!("compile it with {form} weights, and load the compiled folder without that option");
        Error::invalid("a Core ML, MIL or ONNX model is not quantized as it is loaded", remedy)
    };
    settings.quantization.map(refusal).map_or(Ok(()), Err)
}
