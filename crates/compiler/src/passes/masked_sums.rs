//! The sum of scores and a mask in attention that is spelt out.
//!
//! ```text
//! scores + mask                       ->  min(scores + max(mask, -30000), ceiling)
//! select(keeps, scores, -1e9) + mask  ->  select(keeps, that, -65472)
//! ```
//!
//! The ceiling is -65472 where the mask hides a key, and 65472 elsewhere.

use anekit_base::Result;
use anekit_ir::{Builder, Node, Op, Value};

use super::masks::{Fills, HIDDEN, MASKED, Masks, is_all};

pub struct MaskedSums {
    fills: Fills,
    masks: Masks,
}

impl Default for MaskedSums {
    fn default() -> Self {
        Self { fills: Fills::raising_to(MASKED), masks: Masks::default() }
    }
}

impl MaskedSums {
    /// What stands for a sum of `shape` that only a softmax reads.
    pub fn sum(&mut self, b: &mut Builder, mut terms: [Value; 2], shape: &[usize]) -> Result<Value> {
        let mut selects = Vec::new();
        for term in &mut terms {
            while let Some((select, scores)) = filled_scores(b, *term, shape) {
                selects.push((select, scores));
                *term = scores;
            }
        }
        let mut sum = self.plain_sum(b, terms, shape)?;
        for (select, scores) in selects {
            let (condition, hidden) = (b.call(&select).value("cond"), b.scalar_like(sum, HIDDEN));
            let keeps = b.call(&select).value("a") == scores;
            b.label(select.label);
            sum = if keeps { b.select(condition, sum, hidden) } else { b.select(condition, hidden, sum) }?;
        }
        Ok(sum)
    }

    /// Either term may be a mask, or both. Scores have the full shape, and are computed or meet a clear mask.
    fn plain_sum(&mut self, b: &mut Builder, given: [Value; 2], shape: &[usize]) -> Result<Value> {
        let mut terms = [self.fills.raised(b, given[0])?, self.fills.raised(b, given[1])?];
        let has_fills = [0, 1].map(|at| terms[at] != given[at]);
        let is_variable = |at: usize| b.constant(terms[at]).is_none();
        let is_whole = |at: usize| b.shape(terms[at]) == shape;
        let is_clear_mask = |at: usize| has_fills[at] || is_variable(at) && !is_whole(at);
        let needs_floor = [0, 1].map(|at| {
            let is_scores = b.producer(terms[at]).is_some() || is_variable(at) && is_clear_mask(1 - at);
            !(is_whole(at) && is_scores)
        });
        let mut masks = Vec::new();
        for at in [0, 1] {
            if needs_floor[at] {
                terms[at] = self.masks.finite(b, terms[at])?;
            }
            if needs_floor[at] || has_fills[at] {
                masks.push(terms[at]);
            }
        }
        let [x, y] = terms;
        let sum = if b.constant(x).is_some() { Masks::add(b, y, x) } else { Masks::add(b, x, y) }?;
        masks.into_iter().try_fold(sum, |sum, mask| self.masks.hide(b, sum, mask))
    }
}

/// If `term` puts a mask's constant in the place of some scores of `shape`, its op and those scores.
fn filled_scores(b: &Builder, term: Value, shape: &[usize]) -> Option<(Node, Value)> {
    let select = b.producer(term).filter(|node| node.op == Op::Select)?;
    let [first, second] = ["a", "b"].map(|name| b.call(select).value(name));
    let (scores, _) = [(first, second), (second, first)].into_iter().find(|&(scores, fill)| {
        b.constant(scores).is_none() && b.shape(scores) == shape && is_all(b, fill, |fill| fill <= MASKED)
    })?;
    Some((select.clone(), scores))
}
