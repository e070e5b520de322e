//! Tries a model on inputs: as it is written, and as anekit compiles it.

use std::borrow::Cow;
use std::sync::Arc;

use anekit_base::{Error, ErrorKind, Result};
use anekit_compiler::{Function, Module, PortSpec, Ranges, in_fp16};
use anekit_formats::state;
use anekit_ir::{Graph, Tensor};

use super::numerics::{DRIFT, Seen, Trace, compare, percent};
use super::{Finding, Report, Severity, Verdict};
use crate::device::{Devices, Processor, Source};
use crate::rounds::zeros;
use crate::{Calibration, Session, conform};

/// Outputs that are off by more than this are wrong, not merely imprecise.
const WRONG: f64 = 0.1;

pub struct Trial<'a> {
    host: &'a Processor,
    /// The graph that the chip would get with no rewriting.
    written: Cow<'a, Graph>,
    inputs: Vec<Tensor>,
    exact: Trace,
}

impl<'a> Trial<'a> {
    pub fn new(
        host: &'a Processor,
        source: &'a Graph,
        given: &[(String, Tensor)],
        as_is: bool,
    ) -> Result<Self> {
        let (ports, states) = (PortSpec::all(source, source.inputs()), state::names(source));
        let is_fresh = |port: &&PortSpec| {
            states.contains(&port.name) && given.iter().all(|(name, _)| *name != port.name)
        };
        let fresh = ports.iter().filter(is_fresh).map(|port| (port.name.clone(), zeros(port)));
        let inputs = conform(&ports, &fresh.chain(given.iter().cloned()).collect::<Vec<_>>(), false)?;
        let written = if as_is { Cow::Borrowed(source) } else { Cow::Owned(in_fp16(source)?) };
        Ok(Self { host, written, exact: Trace::of(host, source, None, &inputs)?, inputs })
    }

    pub fn ranges(&self, module: &Module) -> Result<Ranges> {
        let calibration = Calibration::on(self.host);
        self.run(&calibration.session(module), &module.functions[0].0)?;
        Ok(calibration.ranges())
    }

    fn run(&self, session: &Session, function: &str) -> Result<Vec<Tensor>> {
        let call = session.load(function, &[])?;
        call.inputs.iter().zip(&self.inputs).try_for_each(|(port, tensor)| port.write(tensor))?;
        call.run()?;
        call.outputs.iter().map(|port| port.read()).collect()
    }

    /// Adds what the inputs show. `compiled` is absent for a model that is checked as is.
    pub fn judge(&self, report: &mut Report, compiled: Option<&Function<Graph>>) -> Result<()> {
        let simulated = Trace::of(self.host, &self.written, Some(report.chip), &self.inputs)?;
        let mut comparison = compare(&self.written, report.chip, &simulated, &self.exact);
        report.layers.iter_mut().for_each(|layer| layer.error = comparison.errors.get(&layer.name).copied());
        let as_written = self.exact.worst(&simulated.outputs);
        let ((output, error), failure) = match compiled.map(|function| self.run_compiled(report, function)) {
            Some(Ok(outputs)) => (self.exact.worst(&outputs), None),
            Some(Err(error)) if error.kind() == ErrorKind::Overflow => ((0, f64::INFINITY), Some(error)),
            Some(Err(error)) => return Err(error),
            None => (as_written, None),
        };
        let (before, after) = (percent(as_written.1), percent(error));
        let outcome = match (compiled, &failure) {
            (_, Some(failure)) => format!("scaling does not cure it: {}", failure.cause()),
            _ if as_written.1.max(error) <= DRIFT => format!("the outputs still agree, within {after}"),
            (None, _) => format!(
                "the outputs are off by {after}; check without --as-is to see whether scaling cures it"
            ),
            _ if error <= DRIFT => {
                format!("scaling and rewriting cure it: the outputs are off by {after}, not by {before}")
            }
            _ => format!("scaling does not cure it: the outputs are off by {after}"),
        };
        if comparison.findings.is_empty() && error > DRIFT {
            comparison.findings.push(Finding {
                rule: if error.is_finite() { "fp16-drift" } else { "fp16-overflow" }.into(),
                op: self.written.outputs()[output].name.clone(),
                severity: Severity::Warning,
                message: "this output differs from fp32's".into(),
                fix: failure.as_ref().map_or("use --device cpu", Error::remedy).into(),
                evidence: "`sim` beside `cpu`".into(),
            });
        }
        for mut finding in comparison.findings {
            finding.message = format!("{}; {outcome}", finding.message);
            finding.severity = match error {
                _ if error > WRONG => Severity::Error,
                _ if as_written.1.max(error) > DRIFT => Severity::Warning,
                _ => Severity::Note,
            };
            report.findings.retain(|known| (&known.rule, &known.op) != (&finding.rule, &finding.op));
            report.findings.push(finding);
        }
        report.output_error = Some(error);
        if failure.is_some() {
            report.verdict = Verdict::Blocked;
        } else if compiled.is_some() && as_written.1 > DRIFT && report.verdict == Verdict::Runs {
            report.verdict = Verdict::RunsRewritten;
        }
        Ok(())
    }

    fn run_compiled(&self, report: &Report, function: &Function<Graph>) -> Result<Vec<Seen>> {
        let devices =
            Devices { engine: Arc::new(self.host.simulating(report.chip)), host: self.host.clone() };
        let loaded =
            function.try_map(|_, step| Ok::<_, Error>(Source::Graph(Arc::new(step.program.clone()))))?;
        let outputs = self.run(&Session::new(devices, vec![loaded], None), &function.name)?;
        Ok(outputs.iter().map(|tensor| Seen::of(&tensor.to_f32(), usize::MAX)).collect())
    }
}
