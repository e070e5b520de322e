//! What the user chooses about where and how a model runs.

use std::fmt;
use std::num::NonZero;
use std::str::FromStr;
use std::sync::Arc;

use anekit_base::{Error, Reporter, Result};
use anekit_compiler::Chip;

use crate::cache::Cache;
use crate::device::{Devices, Processor};

/// Where a model runs. Parses from and displays as `auto`, `ane`, `cpu`, `sim` or `sim:CHIP`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The best that is available.
    #[default]
    Auto,
    /// The Neural Engine itself. This version has no backend for it, and says so.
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
                    "use auto, cpu, sim or sim:CHIP",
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

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub device: DeviceChoice,
    /// All cores, if not given.
    pub threads: Option<usize>,
    pub cache: Cache,
    pub reporter: Reporter,
}

impl Settings {
    /// `compiled_for` is the chip of the folder that is to run, if it is one.
    pub fn open_devices(&self, compiled_for: Option<Chip>) -> Result<Devices> {
        let host = self.processor()?;
        let chip = match self.device {
            DeviceChoice::Cpu => return Ok(Devices::only(host)),
            DeviceChoice::Sim(Some(chip)) => chip,
            DeviceChoice::Sim(None) | DeviceChoice::Auto => compiled_for.unwrap_or_default(),
            DeviceChoice::Ane => {
                return Err(Error::unsupported(
                    "this version of anekit cannot drive the Neural Engine itself",
                    "use --device sim, which runs the same programs with the chip's arithmetic",
                ));
            }
        };
        Ok(Devices { engine: Arc::new(host.simulating(chip)), host })
    }

    pub(crate) fn processor(&self) -> Result<Processor> {
        const MOST_THREADS: usize = 1024;
        match self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get)) {
            threads @ 1..=MOST_THREADS => Ok(Processor::new(threads)),
            threads => Err(Error::invalid(format!("cannot run on {threads} threads"), "use from 1 to 1024")),
        }
    }
}
