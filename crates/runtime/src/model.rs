//! Runs one function of a model or a compiled folder on named tensors.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anekit_base::{Error, ErrorKind, Event, Result};
use anekit_compiler::{Chip, Function, PortSpec, Ranges, lower};
use anekit_formats::{ReadOptions, Signature, read_signature};
use anekit_ir::{Graph, Tensor};

use crate::device::{Devices, Source};
use crate::folder::CompiledFolder;
use crate::inputs::{MASKED, conform};
use crate::rounds::{Rounds, check_shareable};
use crate::source_model::{MAIN, Ports, SourceModel, unlowered};
use crate::{Calibration, Call, Port, Session, Settings};

/// An input this many times smaller than the one that a model was scaled for would lose precision.
const MOST_SHRINKAGE: f32 = 16.0;

pub struct Model {
    origin: Origin,
    shaped: Shaped,
    /// The state while no programs hold it. Where it names none, a state is zeros.
    parked: Vec<(String, Tensor)>,
}

/// What it takes to read the model again for other shapes.
struct Origin {
    path: PathBuf,
    options: ReadOptions,
    signature: Signature,
    as_is: bool,
    devices: Devices,
    settings: Settings,
}

/// The model for one choice of shapes.
struct Shaped {
    ports: Ports,
    /// `None` until a model that is scaled for its inputs has seen some.
    rounds: Option<Rounds>,
    lowering: Option<Lowering>,
}

/// What it takes to compile a source graph again for other ranges.
struct Lowering {
    source: SourceModel,
    chip: Chip,
    calibration: Calibration,
    /// The largest magnitude in each input that it was last scaled for.
    sizes: Vec<f32>,
}

impl Model {
    /// With `as_is` the program goes to the device with no rewriting.
    pub fn load(path: &Path, options: &ReadOptions, as_is: bool, settings: &Settings) -> Result<Self> {
        Self::load_like(path, options, as_is, settings, &[])
    }

    /// Flexible inputs start in the shapes of `example`, and stay flexible.
    pub fn load_like(
        path: &Path,
        options: &ReadOptions,
        as_is: bool,
        settings: &Settings,
        example: &[(String, Tensor)],
    ) -> Result<Self> {
        refuse_quantization(settings)?;
        let origin = |signature, as_is, devices| Origin {
            path: path.to_owned(),
            options: options.clone(),
            signature,
            as_is,
            devices,
            settings: settings.clone(),
        };
        if !CompiledFolder::exists_at(path) {
            let origin = origin(read_signature(path, options)?, as_is, settings.open_devices(None)?);
            let shaped = origin.read(&origin.signature.fix_shapes(options, example))?;
            return Ok(Self { shaped, origin, parked: Vec::new() });
        }
        let (folder, function) = (CompiledFolder::open(path)?, options.function.as_deref());
        if folder.plan.decoder.is_some() && function.is_none() {
            let cause = format!("{} is a compiled language model", path.display());
            return Err(Error::invalid(cause, "use `anekit generate` or `anekit score`"));
        }
        if folder.plan.encoder.is_some() && function.is_none() {
            let cause = format!("{} is a compiled encoder", path.display());
            return Err(Error::invalid(cause, "use `anekit embed` or `anekit rerank`"));
        }
        let devices = settings.open_devices(Some(folder.plan.chip))?;
        let shaped = Shaped::ready(&Session::of_folder(devices.clone(), &folder)?, function.unwrap_or(MAIN))?;
        let is_compiled = |(name, shape): &&(String, Vec<usize>)| {
            shaped.ports.inputs.iter().any(|input| input.name == *name && input.shape == *shape)
        };
        if let Some((name, shape)) = options.shapes.iter().find(|chosen| !is_compiled(chosen)) {
            let cause =
                format!("{} was not compiled for an input `{name}` of shape {shape:?}", path.display());
            return Err(Error::invalid(cause, "give --shape to `anekit compile`"));
        }
        Ok(Self { origin: origin(Signature::default(), false, devices), shaped, parked: Vec::new() })
    }

    /// A graph in memory has no flexible inputs, so it is never read again.
    pub fn from_graph(graph: Graph, as_is: bool, settings: &Settings) -> Result<Self> {
        refuse_quantization(settings)?;
        if graph.outputs().is_empty() {
            return Err(Error::invalid("the graph has no outputs", "name a result with `Graph::output`"));
        }
        let origin = Origin {
            path: "a graph".into(),
            options: ReadOptions::default(),
            signature: Signature::default(),
            as_is,
            devices: settings.open_devices(None)?,
            settings: settings.clone(),
        };
        Ok(Self { shaped: origin.prepare(graph)?, origin, parked: Vec::new() })
    }

    pub fn device(&self) -> String {
        self.origin.devices.engine.name()
    }

    pub fn inputs(&self) -> &[PortSpec] {
        &self.shaped.ports.inputs
    }

    pub fn outputs(&self) -> &[PortSpec] {
        &self.shaped.ports.outputs
    }

    /// The outputs in order, and the time on the device. A model that was loaded from its source is
    /// scaled for its first inputs, and again for any that overflow or are far smaller.
    pub fn run(&mut self, given: &[(String, Tensor)]) -> Result<(Vec<Tensor>, Duration)> {
        let given = self.origin.signature.arrange(given);
        self.follow_shapes(&given)?;
        let inputs = conform(self.inputs(), &given, self.takes_nan())?;
        if let Some(lowering) = &mut self.shaped.lowering
            && let Some(position) = lowering.shrunken(&inputs)
        {
            let name = &self.shaped.ports.inputs[position].name;
            self.origin
                .settings
                .reporter
                .notice(&format!("scaling the model again for the size of `{name}`"));
            lowering.calibration = Calibration::on(&self.origin.devices.host);
            self.unload()?;
        }
        match (self.shaped.rounds.as_mut().map(|rounds| rounds.run(&inputs)), &self.shaped.lowering) {
            (Some(Err(error)), Some(_)) if error.kind() == ErrorKind::Overflow => {
                self.origin.settings.reporter.notice(&format!("scaling the model again: {}", error.cause()));
            }
            (Some(outcome), _) => return outcome,
            (None, _) => {}
        }
        self.unload()?;
        let lowering = self.shaped.lowering.as_mut().expect("a model without programs has its source");
        lowering.sizes = inputs.iter().map(size).collect();
        lowering.source.calibrate(&lowering.calibration, &inputs, &self.parked)?;
        let rounds = lowering.compile(Some(&lowering.calibration.ranges()), &self.origin)?;
        rounds.set_state(&self.parked)?;
        self.shaped.rounds.insert(rounds).run(&inputs).map_err(|error| match error.kind() {
            ErrorKind::Overflow => error.with_remedy(
                "scaling cannot cure this; make the port fp32 if it is one, or use --device cpu",
            ),
            _ => error,
        })
    }

    /// Reads the source again if a flexible input comes in another shape.
    fn follow_shapes(&mut self, given: &[(String, Tensor)]) -> Result<()> {
        let options = self.origin.signature.fix_shapes(&self.origin.options, given);
        let is_new = |(name, shape): &(String, Vec<usize>)| {
            self.inputs().iter().any(|input| input.name == *name && input.shape != *shape)
        };
        if options.shapes.iter().any(is_new) {
            let (shaped, state) = (self.origin.read(&options)?, self.state()?);
            shaped.rounds.iter().try_for_each(|rounds| rounds.set_state(&state))?;
            (self.shaped, self.parked) = (shaped, state);
        }
        Ok(())
    }

    pub fn has_state(&self) -> bool {
        self.shaped.ports.has_state
    }

    /// A state that it does not name is zeros.
    pub fn state(&self) -> Result<Vec<(String, Tensor)>> {
        self.shaped.rounds.as_ref().map_or_else(|| Ok(self.parked.clone()), Rounds::state)
    }

    fn unload(&mut self) -> Result<()> {
        (self.parked, self.shaped.rounds) = (self.state()?, None);
        Ok(())
    }

    pub fn reset_state(&mut self) -> Result<()> {
        self.set_state(Vec::new())
    }

    /// Takes what [`Model::state`] gave.
    pub fn set_state(&mut self, state: Vec<(String, Tensor)>) -> Result<()> {
        self.parked = state;
        self.shaped.rounds.iter().try_for_each(|rounds| rounds.set_state(&self.parked))
    }

    /// Another call of the loaded programs, with buffers of its own but for the `shared` ones. A source
    /// that has not run yet is compiled without scaling.
    pub fn call(&mut self, shared: &[(&str, &Port)]) -> Result<Call> {
        let Shaped { ports, rounds, lowering } = &mut self.shaped;
        if ports.has_state {
            return Err(Error::unsupported(
                "requests on a model with state are not implemented",
                "use `Model::run`",
            ));
        }
        if let (None, Some(lowering)) = (&rounds, lowering) {
            lowering.sizes = vec![0.0; ports.inputs.len()];
            *rounds = Some(lowering.compile(None, &self.origin)?);
        }
        let own = &rounds.as_ref().expect("a model without a source has its programs").call;
        shared.iter().try_for_each(|(name, given)| check_shareable(&own.port(name)?.spec, &given.spec))?;
        let buffers: Vec<_> = shared.iter().map(|(name, port)| (*name, &port.buffer)).collect();
        own.session.load(&own.function, &buffers)
    }

    /// Whether inputs may hold NaN.
    pub fn takes_nan(&self) -> bool {
        self.origin.as_is || self.origin.devices.engine.chip().is_none()
    }
}

impl Origin {
    fn read(&self, options: &ReadOptions) -> Result<Shaped> {
        self.prepare(self.devices.host.read_model(&self.path, options)?)
    }

    fn prepare(&self, graph: Graph) -> Result<Shaped> {
        let Self { devices, signature, .. } = self;
        let session = match (devices.engine.chip(), &signature.verbatim) {
            (None, _) => Session::as_is(devices.clone(), Source::Graph(Arc::new(graph)))?,
            (Some(chip), _) if !self.as_is => {
                let (source, calibration) = (SourceModel::new(&graph)?, Calibration::on(&devices.host));
                let lowering = Some(Lowering { source, chip, calibration, sizes: Vec::new() });
                return Ok(Shaped { ports: Ports::of_graph(&graph), rounds: None, lowering });
            }
            (Some(_), Some(text)) => {
                Session::as_is(devices.clone(), Source::File(text.clone(), Some(signature.function.clone())))?
            }
            (Some(chip), None) => self.printed(chip, &[unlowered(&graph)?])?,
        };
        Shaped::ready(&session, MAIN)
    }

    fn printed(&self, chip: Chip, functions: &[Function<Graph>]) -> Result<Session> {
        let name = self.path.display().to_string();
        Session::of_lowered(self.devices.clone(), (chip, functions), &name, &self.settings)
    }
}

impl Shaped {
    fn ready(session: &Session, name: &str) -> Result<Self> {
        let (rounds, function) = (Rounds::load(session, name)?, session.function(name)?);
        let ports = Ports::new(function.inputs.clone(), function.outputs.clone());
        Ok(Self { ports, rounds: Some(rounds), lowering: None })
    }
}

impl Lowering {
    /// An input that is far smaller than before, or that has been seen only as zeros. Unlike an
    /// overflow, the precision that it would lose does not show in the outputs.
    fn shrunken(&self, inputs: &[Tensor]) -> Option<usize> {
        self.sizes.iter().zip(inputs).position(|(&before, input)| {
            let now = size(input);
            now > 0.0 && (before == 0.0 || now * MOST_SHRINKAGE < before)
        })
    }

    fn compile(&self, ranges: Option<&Ranges>, origin: &Origin) -> Result<Rounds> {
        origin.settings.reporter.send(Event::Working(&format!("compiling for {}", self.chip)));
        Rounds::load(&origin.printed(self.chip, &lower(&self.source.module, self.chip, ranges)?)?, MAIN)
    }
}

fn refuse_quantization(settings: &Settings) -> Result<()> {
    let refusal = |form| {
        let remedy =
            format!("compile it with {form} weights, and load the compiled folder without that option");
        Error::invalid("only a language model is quantized as it is loaded", remedy)
    };
    settings.quantization.map(refusal).map_or(Ok(()), Err)
}

/// The largest magnitude among floats that are neither infinite nor masks.
fn size(tensor: &Tensor) -> f32 {
    let values = if tensor.dtype().is_float() { tensor.to_f32() } else { Vec::new() };
    let plain = values.into_iter().filter(|&value| value > MASKED && value.is_finite());
    plain.fold(0.0, |size, value| value.abs().max(size))
}
