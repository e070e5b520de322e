//! Writes the programs of a module of many functions, once they are verified on its samples.

use std::path::Path;

use anekit_base::Result;
use anekit_compiler::{Chip, Choices, Module};
use anekit_runtime::device::Devices;
use anekit_runtime::folder::Artifacts;
use anekit_runtime::tolerance::{AIM, DEFAULT_TOLERANCE};
use anekit_runtime::{Session, Settings};

use crate::accuracy::Distance;
use crate::guard::{ACCURACY, Assurance};
use crate::lowerer::RunSamples;
use crate::verify::{Driver, Effort, kept_layers};

const WHAT: &str = "the model's outputs on its built-in samples";

pub struct Verification<'a> {
    pub module: &'a Module,
    /// What `module` was quantized from, if it was.
    pub original: Option<&'a Module>,
    pub run_samples: &'a RunSamples<'a>,
    pub chip: Chip,
    pub choices: Choices,
    pub settings: &'a Settings,
}

impl Verification<'_> {
    /// `root` is empty. `described` adds the model's own section to the plan.
    pub fn write(self, root: &Path, described: impl FnOnce(Artifacts) -> Artifacts) -> Result<()> {
        let Self { module, run_samples, chip, choices, settings, .. } = self;
        let (literal, expected, effort, folder) = (None, None, Effort::Full, Some(root));
        // Beside what quantizing loses, a few per cent are not worth a slower plan.
        let aim =
            if self.original.is_some() { settings.tolerance().clamp(AIM, DEFAULT_TOLERANCE) } else { AIM };
        let best = Driver {
            module,
            literal,
            run_samples,
            expected,
            chip,
            choices,
            effort,
            is_guarded: false,
            spares_unstable_rows: true,
            aim,
            folder,
            settings,
        }
        .run()?;
        let (found, mut error) = (best.results.as_ref().map_err(Clone::clone)?, best.distance.error());
        Settings { quantization: None, ..settings.clone() }.check_error(WHAT, error)?;
        if let Some(original) = self.original {
            let exact =
                run_samples(&Session::of_graphs(Devices::only(settings.processor()?), original.graphs()))?;
            error = Distance::between(found, &exact, || Ok(exact.clone())).error();
            // Four bits are off by design, and `score` says what that means for a text.
            settings.tolerance.map_or(Ok(()), |_| settings.check_error(WHAT, error))?;
        }
        settings.tell_error(WHAT, error);
        let kept_in_fp32 = kept_layers(&best.lowered).iter().map(|kept| kept.name().into()).collect();
        let accuracy = Assurance { output_error: Some(error), kept_in_fp32, ..Assurance::default() };
        described(Artifacts::new(chip, &best.functions())?)
            .with_section(ACCURACY, &accuracy)
            .write_over(root, best.is_written)
    }
}
