//! Runs one function of a MIL file or a compiled folder on named tensors.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anekit_base::{Error, ErrorKind, Event, Result};
use anekit_compiler::{Chip, Module, PortSpec, Ranges, canonicalize, lower};
use anekit_ir::{DType, Graph, Tensor};

use crate::cache::Key;
use crate::device::{Devices, Source};
use crate::folder::{Artifacts, CompiledFolder, publish};
use crate::{Calibration, Call, Session, Settings};

const MAIN: &str = "main";
/// An input this many times smaller than the one that a model was scaled for would lose precision.
const MOST_SHRINKAGE: f32 = 16.0;
/// From here down a number is taken for a mask's stand-in for minus infinity.
const MASKED: f32 = -1e9;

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
        let Self { path, module, chip, calibration, sizes, settings } = self;
        *sizes = inputs.iter().map(size).collect();
        settings.reporter.send(Event::Working(&format!("compiling for {chip}")));
        let ranges = calibrate(calibration, module, inputs)?;
        let artifacts = Artifacts::new(*chip, &lower(module, *chip, Some(&ranges))?, None)?;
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

/// The given tensors in the ports' order and types.
fn conform(ports: &[PortSpec], given: &[(String, Tensor)], takes_nan: bool) -> Result<Vec<Tensor>> {
    let expected = || {
        let described: Vec<String> =
            ports.iter().map(|port| format!("`{}` ({} {:?})", port.name, port.dtype, port.shape)).collect();
        if ports.is_empty() {
            "the model takes no inputs".into()
        } else {
            format!("the model takes {}", described.join(", "))
        }
    };
    for (position, (name, _)) in given.iter().enumerate() {
        if !ports.iter().any(|port| port.name == *name) {
            return Err(Error::invalid(format!("there is no input `{name}`"), expected()));
        }
        if given[..position].iter().any(|(earlier, _)| earlier == name) {
            return Err(Error::invalid(format!("the input `{name}` is given twice"), "give it once"));
        }
    }
    let conformed = |port: &PortSpec| {
        let fault = |fault: String| Error::invalid(format!("the input `{}` {fault}", port.name), expected());
        let (_, tensor) =
            given.iter().find(|(name, _)| *name == port.name).ok_or_else(|| fault("is missing".into()))?;
        if tensor.shape() != port.shape {
            return Err(fault(format!("has the shape {:?}", tensor.shape())));
        }
        let converted = tensor.cast(port.dtype);
        // Floats may be rounded, but no value may become another: infinite, truncated or clamped.
        // Only masks become the infinity that they stand for.
        let is_lost = |&(before, after): &(f64, f64)| match port.dtype.is_float() {
            true => {
                before.is_finite()
                    && after.is_infinite()
                    && !(port.dtype == DType::Fp16 && before <= f64::from(MASKED))
            }
            false => before != after,
        };
        if tensor.dtype() != port.dtype
            && let Some((value, _)) = tensor.values().zip(converted.values()).find(is_lost)
        {
            return Err(fault(format!("holds {value}, which {} cannot", port.dtype)));
        }
        if !takes_nan && converted.to_f32().iter().any(|value| value.is_nan()) {
            return Err(fault("holds NaN, which the chip reads as infinity".into())
                .with_remedy("remove the NaN, or use --device cpu"));
        }
        Ok(converted)
    };
    ports.iter().map(conformed).collect()
}
