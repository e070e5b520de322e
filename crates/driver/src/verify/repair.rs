//! Searches for the cheapest choices that bring a plan's error down: other scales, then other spellings, and
//! then keeping in fp32 the stretches that lose the result.

use std::collections::{HashMap, HashSet};

use anekit_base::{Event, Result};
use anekit_compiler::cost::multiply_adds;
use anekit_compiler::{Choices, Lowered, Placement, RangeKey, Ranges, Spelling};
use anekit_ir::{Graph, Op};
use anekit_runtime::tolerance::{AIM, percent};

use super::blame::Reference;
use super::{Attempt, Bench};

/// The host does this many multiply-adds in about the time of a few dispatches.
const FEW_MULTIPLY_ADDS: f64 = (1 << 25) as f64;
const MOST_ROUNDS: usize = 8;
const MOST_STRETCHES_TRIED_WITHOUT: usize = 8;

type Change = fn(Choices) -> Choices;

/// How much of the model may leave the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// All of a small model. Of a large one a tenth of its products, or half if it is otherwise past the tolerance.
    Full,
    /// No product: the samples are one call among many.
    Light,
}

fn host_work(lowered: &[Lowered]) -> (f64, f64) {
    let (mut on_host, mut in_all) = (0.0, 0.0);
    for step in lowered.iter().flat_map(|lowered| &lowered.function.steps) {
        let own: f64 = step.program.nodes().iter().map(|node| multiply_adds(&step.program, node)).sum();
        in_all += own;
        on_host += if step.runs_on == Placement::Host { own } else { 0.0 };
    }
    (on_host, in_all)
}

impl Bench<'_> {
    pub(super) fn repaired(&mut self, first: Attempt) -> Result<Attempt> {
        let (on_host, in_all) = host_work(&first.lowered);
        let (is_small, aim) = (in_all <= FEW_MULTIPLY_ADDS, self.driver.aim);
        let is_right = |attempt: &Attempt| {
            attempt.distance.error() <= aim && !(is_small && attempt.distance.has_wrong_integers)
        };
        if is_right(&first) {
            return Ok(first);
        }
        let error = first.distance.error();
        let fault =
            if error.is_finite() { format!("an error of {}", percent(error)) } else { "an overflow".into() };
        self.driver.settings.reporter.send(Event::Working(&format!("repairing {fault}")));
        let mut best = first;
        for (choices, worthwhile) in self.cheap_choices() {
            let attempt = self.attempt(choices(best.choices.clone()))?;
            if is_right(&attempt) {
                return Ok(attempt);
            } else if attempt.distance.error() < worthwhile * best.distance.error() {
                best = attempt;
            }
        }
        let allowance = on_host
            + match self.driver.effort {
                Effort::Light => 0.0,
                Effort::Full if is_small => in_all,
                Effort::Full if error > self.driver.settings.tolerance().max(AIM) => in_all / 2.0,
                Effort::Full => in_all / 10.0,
            };
        let best = self.with_stretches_in_fp32(best, allowance, &is_right)?;
        match self.driver.literal.filter(|_| !is_right(&best) && allowance >= in_all) {
            Some(_) => self.attempt(Choices {
                keeps_all_in_fp32: true,
                folds_ports: self.driver.choices.folds_ports,
                ..Choices::default()
            }),
            None => Ok(best),
        }
    }

    /// Each with the share of the error that it must get below, to be worth its cost.
    fn cheap_choices(&self) -> Vec<(Change, f64)> {
        let rescale: Change =
            |choices| Choices { favours_small_rows: !choices.favours_small_rows, ..choices };
        let respell: Change = |choices| Choices { spelling: Spelling::Precise, ..choices };
        let has_spellings = self
            .graphs()
            .flat_map(Graph::nodes)
            .any(|node| matches!(node.op, Op::Sigmoid | Op::Silu | Op::Gelu));
        [(rescale, 0.95)].into_iter().chain(has_spellings.then_some((respell, 0.75))).collect()
    }

    fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.driver.module.functions.iter().map(|(_, function)| function.graph())
    }

    /// Each round keeps the ops where errors begin. One that is blamed again only amplifies what its operands
    /// have lost, so its stretch grows towards the inputs.
    fn with_stretches_in_fp32(
        &mut self,
        start: Attempt,
        allowance: f64,
        is_right: &dyn Fn(&Attempt) -> bool,
    ) -> Result<Attempt> {
        let (reference, base) = (Reference::record(self)?, start.choices.clone());
        let (mut stretches, mut reaches) =
            (Vec::<HashSet<RangeKey>>::new(), HashMap::<RangeKey, usize>::new());
        let with = |stretches: &[HashSet<RangeKey>]| Choices {
            in_fp32: base.in_fp32.iter().chain(stretches.iter().flatten()).cloned().collect(),
            ..base.clone()
        };
        let (mut culprits, mut best) = (reference.culprits(self, &start)?, start);
        for _ in 0..MOST_ROUNDS {
            if culprits.is_empty() {
                break;
            }
            for culprit in culprits {
                let reach =
                    reaches.entry(culprit.clone()).and_modify(|reach| *reach = 2 * *reach + 1).or_insert(0);
                stretches.push(self.graphs().flat_map(|graph| leading_to(graph, &culprit, *reach)).collect());
            }
            let mut attempt = self.attempt(with(&stretches))?;
            if host_work(&attempt.lowered).0 > allowance {
                break;
            }
            if !is_right(&attempt) {
                culprits = reference.culprits(self, &attempt)?;
                best = if attempt.distance.error() < 0.5 * best.distance.error() { attempt } else { best };
                continue;
            }
            // An op may have been blamed for an error that does not matter, and each stretch can cost a program.
            for index in (0..stretches.len().min(MOST_STRETCHES_TRIED_WITHOUT)).rev() {
                let fewer = [&stretches[..index], &stretches[index + 1..]].concat();
                if !fewer.is_empty() && with(&fewer).in_fp32 != attempt.choices.in_fp32 {
                    let without = self.attempt(with(&fewer))?;
                    if is_right(&without)
                        && without.distance.error() <= (AIM / 2.0).max(attempt.distance.error())
                    {
                        (stretches, attempt) = (fewer, without);
                    }
                }
            }
            return Ok(attempt);
        }
        Ok(best)
    }
}

/// The op that makes `key`, and those up to `reach` steps before it.
fn leading_to(graph: &Graph, key: &RangeKey, reach: usize) -> Vec<RangeKey> {
    let keys = Ranges::keys(graph);
    let is_it = |node: &&anekit_ir::Node| {
        node.results.iter().any(|result| keys[result.index()].as_ref() == Some(key))
    };
    let (mut front, mut found): (Vec<_>, HashSet<_>) =
        (graph.nodes().iter().filter(is_it).collect(), HashSet::new());
    for _ in 0..=reach {
        front.retain(|node| found.insert(node.result()));
        front =
            front.iter().flat_map(|node| node.inputs()).filter_map(|input| graph.producer(input)).collect();
    }
    found.into_iter().filter_map(|value| keys[value.index()].clone()).collect()
}
