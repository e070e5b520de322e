//! Runs one function of a MIL file or a compiled folder on named tensors.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anekit_base::{Error, ErrorKind, Event, Result};
use anekit_compiler::{Chip, Module, PortSpec, Ranges, canonicalize, lower};
use anekit_ir::{Graph, Tensor};

use crate::cache::Key;
use crate::device::{Devices, Source};
use crate::folder::{Artifacts, CompiledFolder, publish};
use crate::inputs::{MASKED, conform};
use crate::{Calibration, Call, Port, Session, Settings};

const MAIN: &str = "main";
/// An input this many times smaller than the one that a model was scaled for would lose precision.
const MOST_SHRINKAGE: f32 = 16.0;

pub struct Model {
    devices: Devices,
    inputs: Vec<PortSpec>,
    outputs: Vec<PortSpec>,
    /// `None` until a model that is scaled for its inputs has seen some.
    call: Option<Call>,
    lowering: Option<Lowering>,
    takes_nan: bool,
}

/// What it takes to compile a source graph again for other ranges.
struct Lowering {
    path: PathBuf,
    module: Module,
    chip: Chip,
    calibration: Calibration,
    /// The largest magnitude in each input that it was last scaled for.
    sizes: Vec<f32>,
    settings: Settings,
}

impl Model {
    /// With `as_is` the program goes to the device with no rewriting.
    pub fn load(path: &Path, function: Option<&str>, as_is: bool, settings: &Settings) -> Result<Self> {
        if CompiledFolder::exists_at(path) {
            let folder = CompiledFolder::open(path)?;
            if folder.plan.decoder.is_some() && function.is_none() {
                let cause = format!("{} is a compiled language model", path.display());
                return Err(Error::invalid(cause, "use `anekit generate` or `anekit score`"));
            }
            let devices = settings.open_devices(Some(folder.plan.chip))?;
            return Self::ready(
                &Session::of_folder(devices.clone(), &folder)?,
                function.unwrap_or(MAIN),
                devices,
                false,
            );
        }
        let (source, devices) = (mil_source(path, function)?, settings.open_devices(None)?);
        let Some(chip) = devices.engine.chip().filter(|_| !as_is) else {
            return Self::ready(&Session::as_is(devices.clone(), source)?, MAIN, devices, true);
        };
        let graph = devices.host.graph(&source)?;
        let calibration = Calibration::on(&devices.host);
        let lowering = Lowering {
            path: path.to_owned(),
            module: module_of(&graph)?,
            chip,
            calibration,
            sizes: Vec::new(),
            settings: settings.clone(),
        };
        let (inputs, outputs) =
            (PortSpec::all(&graph, graph.inputs()), PortSpec::all(&graph, graph.outputs()));
        Ok(Self { devices, inputs, outputs, call: None, lowering: Some(lowering), takes_nan: false })
    }

    fn ready(session: &Session, name: &str, devices: Devices, as_is: bool) -> Result<Self> {
        let (call, function) = (session.load(name, &[])?, session.function(name)?);
        let takes_nan = as_is || devices.engine.chip().is_none();
        Ok(Self {
            devices,
            inputs: function.inputs.clone(),
            outputs: function.outputs.clone(),
            call: Some(call),
            lowering: None,
            takes_nan,
        })
    }

    pub fn device(&self) -> String {
        self.devices.engine.name()
    }

    pub fn inputs(&self) -> &[PortSpec] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[PortSpec] {
        &self.outputs
    }

    /// The outputs in order, and the time on the device. A model that was loaded from its source is
    /// scaled for its first inputs, and again for any that overflow or are far smaller.
    pub fn run(&mut self, given: &[(String, Tensor)]) -> Result<(Vec<Tensor>, Duration)> {
        let inputs = conform(&self.inputs, given, self.takes_nan)?;
        if let Some(lowering) = &mut self.lowering
            && let Some(position) = lowering.shrunken(&inputs)
        {
            let name = &self.inputs[position].name;
            lowering.settings.reporter.notice(&format!("scaling the model again for the size of `{name}`"));
            (lowering.calibration, self.call) = (Calibration::on(&self.devices.host), None);
        }
        match (self.call.as_ref().map(|call| evaluate(call, &inputs)), &self.lowering) {
            (Some(Err(error)), Some(lowering)) if error.kind() == ErrorKind::Overflow => {
                lowering.settings.reporter.notice(&format!("scaling the model again: {}", error.cause()));
            }
            (Some(outcome), _) => return outcome,
            (None, _) => {}
        }
        let lowering = self.lowering.as_mut().expect("a model without programs has its source");
        self.call = None;
        let call = self.call.insert(lowering.compile_for(&inputs, &self.devices)?);
        evaluate(call, &inputs).map_err(|error| match error.kind() {
            ErrorKind::Overflow => error.with_remedy(
                "scaling cannot cure this; make the port fp32 if it is one, or use --device cpu",
            ),
            _ => error,
        })
    }

    /// Another call of the loaded programs, with buffers of its own but for the `shared` ones. A source
    /// that has not run yet is compiled without scaling.
    pub fn call(&mut self, shared: &[(&str, &Port)]) -> Result<Call> {
        if let (None, Some(lowering)) = (&self.call, &mut self.lowering) {
            lowering.sizes = vec![0.0; self.inputs.len()];
            self.call = Some(lowering.compile(None, &self.devices)?);
        }
        let own = self.call.as_ref().expect("a model without a source has its programs");
        for (name, given) in shared {
            let (a, b) = (&own.port(name)?.spec, &given.spec);
            if (a.stored, a.exponent, &a.shape) != (b.stored, b.exponent, &b.shape) {
                let describe = |spec: &PortSpec| format!("{} times 2^{}", spec.stored_type(), spec.exponent);
                let cause = format!(
                    "the port `{name}` stores {}, and the buffer of `{}` holds {}",
                    describe(a),
                    b.name,
                    describe(b)
                );
                return Err(Error::invalid(cause, "share a buffer between ports of one shape and type"));
            }
        }
        let buffers: Vec<_> = shared.iter().map(|(name, port)| (*name, &port.buffer)).collect();
        own.session.load(&own.function, &buffers)
    }

    /// Whether inputs may hold NaN.
    pub fn takes_nan(&self) -> bool {
        self.takes_nan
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

    fn compile_for(&mut self, inputs: &[Tensor], devices: &Devices) -> Result<Call> {
        self.sizes = inputs.iter().map(size).collect();
        self.compile(Some(&calibrate(&self.calibration, &self.module, inputs)?), devices)
    }

    fn compile(&self, ranges: Option<&Ranges>, devices: &Devices) -> Result<Call> {
        let Self { path, module, chip, settings, .. } = self;
        settings.reporter.send(Event::Working(&format!("compiling for {chip}")));
        let artifacts = Artifacts::new(*chip, &lower(module, *chip, ranges)?, None)?;
        let mut key = Key::new("artifacts");
        artifacts.digest(&mut key.0)?;
        let description = format!("{} for {chip}", path.display());
        let folder = settings
            .cache
            .get_or_build(&key, &description, &settings.reporter, |root| artifacts.write(root))?;
        Session::of_folder(devices.clone(), &folder)?.load(MAIN, &[])
    }
}

/// The largest magnitude among floats that are neither infinite nor masks.
fn size(tensor: &Tensor) -> f32 {
    let values = if tensor.dtype().is_float() { tensor.to_f32() } else { Vec::new() };
    let plain = values.into_iter().filter(|&value| value > MASKED && value.is_finite());
    plain.fold(0.0, |size, value| value.abs().max(size))
}

/// Compiles a MIL file into the folder `out`, scaled for the samples if there are any.
pub fn compile_graph(
    path: &Path,
    function: Option<&str>,
    samples: &[Vec<(String, Tensor)>],
    chip: Chip,
    out: &Path,
    settings: &Settings,
) -> Result<CompiledFolder> {
    let host = settings.processor()?;
    let graph = host.graph(&mil_source(path, function)?)?;
    let (module, calibration, mut ranges) = (module_of(&graph)?, Calibration::on(&host), None);
    for sample in samples {
        ranges = Some(calibrate(
            &calibration,
            &module,
            &conform(&PortSpec::all(&graph, graph.inputs()), sample, false)?,
        )?);
    }
    if samples.is_empty() {
        settings.reporter.notice(
            "without sample inputs nothing is scaled, so small sums lose precision and large ones fail",
        );
    }
    publish(out, |root| Artifacts::new(chip, &lower(&module, chip, ranges.as_ref())?, None)?.write(root))
}

/// A MIL file, or the one in a program's folder.
fn mil_source(path: &Path, function: Option<&str>) -> Result<Source> {
    let file = if path.is_dir() { path.join("model.mil") } else { path.to_owned() };
    if path
        .extension()
        .is_some_and(|extension| ["onnx", "mlpackage", "mlmodel"].iter().any(|other| extension == *other))
    {
        return Err(Error::unsupported(
            format!("{} is in a format that anekit does not read", path.display()),
            "give a .mil file",
        ));
    }
    if path.is_dir() && !file.exists() {
        let remedy =
            "give a .mil file or the output of `anekit compile`; for a language model use `anekit generate`";
        return Err(Error::invalid(
            format!("{} holds neither model.mil nor plan.json", path.display()),
            remedy,
        ));
    }
    Ok(Source::File(file, function.map(str::to_owned)))
}

fn module_of(graph: &Graph) -> Result<Module> {
    Ok(Module { functions: vec![(MAIN.into(), canonicalize(graph)?)], links: Vec::new() })
}

fn calibrate(calibration: &Calibration, module: &Module, inputs: &[Tensor]) -> Result<Ranges> {
    evaluate(&calibration.session(module).load(MAIN, &[])?, inputs)?;
    Ok(calibration.ranges())
}

fn evaluate(call: &Call, inputs: &[Tensor]) -> Result<(Vec<Tensor>, Duration)> {
    call.inputs.iter().zip(inputs).try_for_each(|(port, tensor)| port.write(tensor))?;
    let start = Instant::now();
    call.run()?;
    let elapsed = start.elapsed();
    Ok((call.outputs.iter().map(|port| port.read()).collect::<Result<_>>()?, elapsed))
}
