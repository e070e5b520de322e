//! What [`check()`] reports.

use std::path::Path;

use anekit_runtime::check::Request;
pub use anekit_runtime::check::{Bound, Finding, Layer, Placement, Program, Report, Severity, Verdict};

use crate::tensor::unwrapped;
use crate::{Chip, Options, Result, Tensor};

/// Says, for each of `chips`, whether a model runs there, where its ops go and how long it may take.
/// It needs no Mac. `model` is a model's file or folder, or the output of [`crate::compile`].
///
/// Given `inputs`, it also runs the simulator beside fp32, and names the first op that overflows,
/// underflows or drifts. The name of a model's only input may be left empty.
///
/// A model with an op that anekit does not implement gives [`Verdict::Unknown`], not an error.
///
/// ```no_run
/// let reports = anekit::check("model.onnx", &["m1".parse()?], &[], &anekit::Options::new())?;
/// for finding in &reports[0].findings {
///     println!("{}: {} ({})", finding.op, finding.message, finding.rule);
/// }
/// # Ok::<(), anekit::Error>(())
/// ```
pub fn check(
    model: impl AsRef<Path>,
    chips: &[Chip],
    inputs: &[(&str, Tensor)],
    options: &Options,
) -> Result<Vec<Report>> {
    let Options { read, as_is, settings, .. } = options;
    let request = Request { chips, inputs: unwrapped(inputs), read: read.clone(), as_is: *as_is, settings };
    anekit_runtime::check::check(model.as_ref(), request)
}
