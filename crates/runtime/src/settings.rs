//! What the user chooses about where and how a model runs.

use std::ffi::OsString;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anekit_base::{Error, ErrorKind, Reporter, Result};
use anekit_compiler::Chip;

use crate::cache::Cache;
use crate::device::ane::NeuralEngine;
use crate::device::{Device, Devices, Processor};

/// Where a model runs. Parses from and displays as `auto`, `ane`, `cpu`, `sim` or `sim:CHIP`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// `Ane` on Apple silicon, or `Cpu` with a notice if the engine cannot be made to work; elsewhere `Sim`.
    #[default]
    Auto,
    /// The Neural Engine itself. It never falls back to another device.
    Ane,
    /// The simulator of a chip. Without one: the chip that a compiled folder was made for, else the default.
    Sim(Option<Chip>),
    /// The processor in fp32, with no lowering.
    Cpu,
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "ane" => Ok(Self::Ane),
            "cpu" => Ok(Self::Cpu),
            "sim" => Ok(Self::Sim(None)),
            other => match other.strip_prefix("sim:") {
                Some(chip) => Ok(Self::Sim(Some(chip.parse()?))),
                None => Err(Error::invalid(
                    format!("there is no device {text:?}"),
                    "use auto, ane, cpu, sim or sim:CHIP",
                )),
            },
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Ane => f.write_str("ane"),
            Self::Cpu => f.write_str("cpu"),
            Self::Sim(None) => f.write_str("sim"),
            Self::Sim(Some(chip)) => write!(f, "sim:{chip}"),
        }
    }
}

/// How weights are compressed. Parses from and displays as `int8` or `int4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// 8-bit integers, with a scale for each output channel.
    Int8,
    /// 4-bit indices into a table of 16 values. The most sensitive weights get `Int8` instead.
    Int4,
}

impl Quantization {
    /// Tells the user if `chip` gains nothing from this form.
    #[doc(hidden)]
    pub fn advise(self, chip: Chip, settings: &Settings) {
        if self == Self::Int8 && !chip.streams_int8() {
            settings.reporter.notice(&format!(
                "{chip} expands int8 weights when it compiles them, so they are no faster there; int4 stays compressed"
            ));
        }
    }
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "int8" => Ok(Self::Int8),
            "int4" => Ok(Self::Int4),
            _ => Err(Error::invalid(format!("there is no quantization {text:?}"), "use int8 or int4")),
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub device: DeviceChoice,
    pub quantization: Option<Quantization>,
    /// The largest error against fp32 that is accepted, if not the default.
    pub tolerance: Option<f64>,
    /// All cores, or on a Mac its performance cores, if not given.
    pub threads: Option<usize>,
    /// Of the random ops in a graph.
    pub seed: u64,
    pub cache: Cache,
    pub reporter: Reporter,
    /// The one route that the `ane` device may take; without it, `ANEKIT_ROUTE` or any.
    pub route: Option<anekit_apple::Route>,
    /// Whether the `ane` device takes a new program's first result without comparing it with the simulator's.
    pub skips_comparison: bool,
    /// A command that, given a route's name, prints what `self_test_here` gives. If it is empty the
    /// self-test runs in this process.
    pub self_test_command: Vec<OsString>,
}

/// The value of an option that is given as text.
pub fn parsed<T: std::str::FromStr>(key: &str, value: &str) -> Result<T> {
    let kind = match std::any::type_name::<T>() {
        "bool" => "true or false",
        "f32" | "f64" => "a number",
        _ => "a whole number that is not negative",
    };
    value.parse().map_err(|_| {
        Error::invalid(format!("the option `{key}` cannot be {value:?}"), format!("give {kind}"))
    })
}

impl Settings {
    /// What [`Settings::set`] takes.
    pub const KEYS: &str = "`device`, `quantize`, `threads`, `tolerance` or `cache`";

    /// Takes an option that is given as text, and says whether it is one of these.
    pub fn set(&mut self, key: &str, value: &str) -> Result<bool> {
        match key {
            "device" => self.device = value.parse()?,
            "quantize" => self.quantization = Some(value.parse()?),
            "threads" => self.threads = Some(parsed(key, value)?),
            "tolerance" => self.tolerance = Some(parsed(key, value)?),
            "cache" => self.cache = Cache::at(value),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// `compiled_for` is the chip of the folder that is to run, if it is one.
    pub fn open_devices(&self, compiled_for: Option<Chip>) -> Result<Devices> {
        let host = self.processor()?;
        let engine: Arc<dyn Device> = match self.device {
            DeviceChoice::Cpu => Arc::new(host.clone()),
            DeviceChoice::Ane => Arc::new(NeuralEngine::open(self, host.clone())?),
            DeviceChoice::Auto if NeuralEngine::EXPECTED => match NeuralEngine::open(self, host.clone()) {
                Ok(engine) => Arc::new(engine),
                Err(error) if error.kind() == ErrorKind::Device => {
                    self.reporter.notice(&format!(
                        "running on cpu, because {}; `anekit doctor` says more",
                        error.cause()
                    ));
                    Arc::new(host.clone())
                }
                Err(error) => return Err(error),
            },
            DeviceChoice::Sim(Some(chip)) => Arc::new(host.simulating(chip)),
            DeviceChoice::Sim(None) | DeviceChoice::Auto => {
                Arc::new(host.simulating(compiled_for.unwrap_or_default()))
            }
        };
        Ok(Devices { engine, host })
    }

    /// The same, but for exact results.
    pub fn in_fp32(&self) -> Self {
        Self { device: DeviceChoice::Cpu, ..self.clone() }
    }

    pub fn processor(&self) -> Result<Processor> {
        const MOST_THREADS: usize = 1024;
        // Everything that computes comes through here.
        if let Some(tolerance) = self.tolerance.filter(|tolerance| tolerance.is_nan() || *tolerance < 0.0) {
            let remedy = "give a relative error from 0 up, such as 0.1 for 10%";
            return Err(Error::invalid(format!("a tolerance of {tolerance} is not possible"), remedy));
        }
        match self.threads.unwrap_or_else(anekit_cpu::usual_threads) {
            threads @ 1..=MOST_THREADS => Ok(Processor::new(threads)),
            threads => Err(Error::invalid(format!("cannot run on {threads} threads"), "use from 1 to 1024")),
        }
    }
}
