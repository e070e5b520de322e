//! One block's forward or backward program with its buffers. A run that overflows, or that its sizes show
//! to have been too coarse, is repeated with other factors: its inputs are still there.

use std::sync::Arc;

use anekit_base::{Error, ErrorKind, Result};
use anekit_runtime::device::Fences;
use anekit_runtime::{BoundPort, Call};

use super::instrument::{FACTORS, Gauges, SIZES};
use super::scales::{Factors, Seeds, Sizes};

const MOST_OVERFLOWS: usize = 3;
const MOST_REFINEMENTS: usize = 4;
/// A run whose factor could have been this many times larger is repeated.
const TOO_COARSE: f32 = 8.0;

pub struct BlockProgram {
    pub call: Arc<Call>,
    gauges: Arc<Gauges>,
    pub sizes: Sizes,
    used: Factors,
}

impl BlockProgram {
    pub fn new(call: Call, gauges: Arc<Gauges>) -> Self {
        let sizes = Sizes::unknown(&gauges.sites);
        let used = sizes.factors(&gauges.sites, Seeds { scale: 1.0, are_adjustable: false });
        Self { call: call.into(), gauges, sizes, used }
    }

    /// Queues a run, and calls `meanwhile` while the device works on it.
    pub fn run(&mut self, seeds: Seeds, meanwhile: impl FnOnce()) -> Result<()> {
        let (mut meanwhile, mut overflows, mut refinements) = (Some(meanwhile), 0, 0);
        self.used = self.sizes.factors(&self.gauges.sites, seeds);
        let mut margin = if self.sizes.is_unknown() { 2.0 } else { TOO_COARSE };
        loop {
            self.write_factors()?;
            let pending = self.call.submit(Fences::default());
            meanwhile.take().into_iter().for_each(|work| work());
            match pending.wait().and_then(|()| self.read_sizes()) {
                Ok(None) => return Ok(()),
                Ok(Some(sizes)) => self.sizes = sizes,
                Err(error) if error.kind() == ErrorKind::Overflow && overflows < MOST_OVERFLOWS => {
                    // The seeds and the products take turns, since either may be at fault.
                    let are_adjustable = seeds.are_adjustable && overflows != 1;
                    self.used.lower(&self.gauges.sites, Seeds { are_adjustable, ..seeds });
                    overflows += 1;
                    continue;
                }
                Err(error) => return Err(error),
            }
            let fitting = self.sizes.factors(&self.gauges.sites, seeds);
            let may_repeat = refinements < MOST_REFINEMENTS && overflows < MOST_OVERFLOWS;
            if !may_repeat || !fitting.are_finer_than(&self.used, margin, &self.gauges.sites) {
                return Ok(());
            }
            (self.used, refinements, margin) = (fitting, refinements + 1, TOO_COARSE);
        }
    }

    /// What the values in a gradient's buffer have been multiplied by.
    pub fn scale_of(&self, output: &str) -> f32 {
        let site = self.gauges.sites.iter().position(|site| site.output.as_deref() == Some(output));
        self.used.gradient_scale * site.map_or(1.0, |site| self.used.sites[site])
    }

    /// In fp32 there are neither factors nor sizes.
    fn instrument(&self, name: &str) -> Option<&BoundPort> {
        self.call.inputs.iter().chain(&self.call.outputs).find(|port| port.spec.name == name)
    }

    fn write_factors(&self) -> Result<()> {
        let Some(port) = self.instrument(FACTORS) else { return Ok(()) };
        let of_sites = self.used.sites.iter().flat_map(|&factor| [factor, factor.recip()]);
        let mut factors = std::iter::once(self.used.seed).chain(of_sites).enumerate();
        factors.try_for_each(|(row, factor)| port.write_row(row, 0, &[factor]))
    }

    fn read_sizes(&self) -> Result<Option<Sizes>> {
        let Some(port) = self.instrument(SIZES) else { return Ok(None) };
        let reported = port.read()?.to_f32();
        if !reported.iter().all(|size| size.is_finite()) {
            return Err(Error::new(
                ErrorKind::Overflow,
                "a value is not finite",
                "check the weights and inputs",
            ));
        }
        Ok(Some(Sizes::measured(&reported, &self.used, &self.gauges)))
    }
}
