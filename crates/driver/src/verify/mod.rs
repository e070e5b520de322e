//! Lowers a module, compares the plan with fp32 on its samples, and repairs it.

mod blame;
mod repair;

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;

use anekit_base::staging::Temporary;
use anekit_base::{Error, ErrorKind, Event, Result, files};
use anekit_compiler::{Chip, Choices, Function, Kept, Lowered, Module};
use anekit_ir::{Graph, Op, Tensor};
use anekit_runtime::device::{Devices, Processor, Source};
use anekit_runtime::folder::{Artifacts, CompiledFolder};
use anekit_runtime::{Session, Settings};

pub use self::repair::Effort;
use crate::accuracy::{Distance, jittered, without_unstable_rows};
use crate::lowerer::{Lowerer, RunSamples};

pub struct Driver<'a> {
    pub module: &'a Module,
    /// The module with nothing changed for fp16's sake, if the host may take all of it as a last resort.
    pub literal: Option<&'a Module>,
    pub run_samples: &'a RunSamples<'a>,
    /// The results to come near, if not those of the module itself in fp32.
    pub expected: Option<&'a [Tensor]>,
    pub chip: Chip,
    /// What the caller has settled.
    pub choices: Choices,
    pub effort: Effort,
    /// The error past which a plan is repaired.
    pub aim: f64,
    /// Whether a call whose peak is raised will be answered in fp32, and not fail.
    pub is_guarded: bool,
    /// Whether to judge the results [`without_unstable_rows`].
    pub spares_unstable_rows: bool,
    /// An empty folder. Plans are then tried from disk, the first from there, which keeps their weights out of memory.
    pub folder: Option<&'a Path>,
    pub settings: &'a Settings,
}

/// A lowering, and what came of running the samples on it.
pub struct Attempt {
    pub choices: Choices,
    pub lowered: Vec<Lowered>,
    /// The samples' results on the simulator, or why there are none.
    pub results: Result<Vec<Tensor>>,
    pub distance: Distance,
    /// Whether [`Driver::folder`] holds its programs.
    pub is_written: bool,
}

impl Attempt {
    pub fn functions(&self) -> Vec<Function<Graph>> {
        self.lowered.iter().map(|lowered| lowered.function.clone()).collect()
    }
}

/// The layers with an op that stays in fp32, each once.
pub fn kept_layers(lowered: &[Lowered]) -> Vec<&Kept> {
    let mut seen = std::collections::HashSet::new();
    let kept = lowered.iter().flat_map(|lowered| &lowered.kept);
    kept.filter(|kept| kept.op != Op::Reshape && seen.insert(kept.name())).collect()
}

/// A driver with what calibration found.
struct Bench<'a> {
    driver: &'a Driver<'a>,
    host: Processor,
    lowerer: Lowerer,
    expected: Vec<Tensor>,
    jittered: OnceCell<Result<Vec<Tensor>>>,
}

impl Driver<'_> {
    /// The best plan that was found. It may still be off.
    pub fn run(&self) -> Result<Attempt> {
        self.settings
            .reporter
            .send(Event::Working(&format!("compiling for {} and verifying against fp32", self.chip)));
        let (host, (lowerer, own)) =
            (self.settings.processor()?, Lowerer::calibrated(self.module, self.run_samples, self.settings)?);
        let mut bench = Bench {
            driver: self,
            lowerer,
            expected: self.expected.map_or(own, <[Tensor]>::to_vec),
            jittered: OnceCell::new(),
            host,
        };
        let first = bench.attempt_in(self.choices.clone(), self.folder)?;
        bench.repaired(first)
    }
}

impl Bench<'_> {
    fn attempt(&mut self, choices: Choices) -> Result<Attempt> {
        let scratch = self.driver.folder.map(|folder| Temporary::at(folder.join("attempt")));
        let attempt = self.attempt_in(choices, scratch.as_ref().map(Temporary::path))?;
        Ok(Attempt { is_written: false, ..attempt })
    }

    fn attempt_in(&mut self, choices: Choices, folder: Option<&Path>) -> Result<Attempt> {
        let Driver { chip, run_samples, literal, module, is_guarded, .. } = *self.driver;
        let module = literal.filter(|_| choices.keeps_all_in_fp32).unwrap_or(module);
        let lowered = self.lowerer.lowered(module, chip, &choices)?;
        // A processor keeps the weight files that it has mapped.
        let host = self.driver.settings.processor()?;
        let devices = Devices { engine: Arc::new(host.simulating(chip)), host };
        let session = match folder {
            Some(root) => {
                let functions: Vec<_> = lowered.iter().map(|lowered| lowered.function.clone()).collect();
                Artifacts::new(chip, &functions)?.write(root)?;
                // Or the weights would be in memory twice.
                let constants = module.functions.iter().flat_map(|(_, own)| own.graph().constants_from(0));
                files::release_pages(&constants.map(|it| &it.stored().bytes()[..]).collect::<Vec<_>>());
                Session::of_folder(devices, &CompiledFolder::open(root)?)?
            }
            None => Session::new(
                devices,
                lowered.iter().map(|lowered| in_memory(&lowered.function)).collect(),
                None,
            ),
        };
        let results = run_samples(&session.guarded(is_guarded));
        let distance = match &results {
            Ok(results) => self.distance(results),
            Err(error) if is_numerical(error) => Distance::UNBOUNDED,
            Err(error) => return Err(error.clone()),
        };
        Ok(Attempt { choices, lowered, results, distance, is_written: folder.is_some() })
    }

    fn distance(&self, results: &[Tensor]) -> Distance {
        let between = |results: &[Tensor]| Distance::between(results, &self.expected, || self.jittered());
        let distance = between(results);
        match (self.driver.spares_unstable_rows && distance.error() > self.driver.aim)
            .then(|| self.jittered())
        {
            Some(Ok(moved)) => {
                let all = results.iter().zip(&self.expected).zip(&moved);
                between(&Vec::from_iter(
                    all.map(|((found, exact), moved)| without_unstable_rows(found, exact, moved)),
                ))
            }
            _ => distance,
        }
    }

    fn jittered(&self) -> Result<Vec<Tensor>> {
        let run = || {
            let functions = self.driver.module.functions.iter();
            let graphs = functions.map(|(name, function)| Ok((name.clone(), jittered(function.graph())?)));
            (self.driver.run_samples)(&Session::of_graphs(
                Devices::only(self.host.clone()),
                graphs.collect::<Result<Vec<_>>>()?,
            ))
        };
        self.jittered.get_or_init(run).clone()
    }
}

/// Whether wrong numbers may be the cause, given that fp32 ran. An index that they put out of range is invalid input.
pub fn is_numerical(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Overflow | ErrorKind::InvalidInput)
}

pub fn in_memory(function: &Function<Graph>) -> Function<Source> {
    let source = |_, step: &anekit_compiler::Step<Graph>| {
        Ok::<_, std::convert::Infallible>(Source::Graph(Arc::new(step.program.clone())))
    };
    let Ok(function) = function.try_map(source);
    function
}
