//! Attention masks that stay finite in fp16, and that no score outweighs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anekit_base::Result;
use anekit_ir::{Builder, Constant, DType, Node, Op, Tensor, Value};

/// From here down a mask hides its key. Added to any sum that the accumulator can hold, it is still finite.
pub const MASKED: f64 = -30000.0;
/// What a hidden score becomes: the lowest fp16 number that is not taken for an overflow.
pub const HIDDEN: f64 = -65472.0;

/// `mask` with -inf and other huge negative values raised to `floor`.
fn raised_to(builder: &mut Builder, mask: Value, floor: f64) -> Result<Value> {
    if let Some(constant) = builder.constant(mask) {
        let values = constant.to_tensor();
        let raised = Tensor::from_values(values.ty().clone(), values.values().map(|value| value.max(floor)));
        return Ok(builder.add_constant(raised));
    }
    let floor = builder.scalar_like(mask, floor);
    builder.maximum(mask, floor)
}

/// Whether `mask` is a constant whose values all pass `test`.
pub fn is_all(builder: &Builder, mask: Value, test: impl Fn(f64) -> bool) -> bool {
    builder.constant(mask).is_some_and(|mask| mask.to_tensor().values().all(test))
}

/// What is made from masks, once for all the layers that share one.
#[derive(Default)]
pub struct Masks {
    finite: HashMap<Value, Value>,
    ceilings: HashMap<Value, Value>,
}

impl Masks {
    /// `mask`, raised to [`MASKED`].
    pub fn finite(&mut self, builder: &mut Builder, mask: Value) -> Result<Value> {
        if let Entry::Vacant(entry) = self.finite.entry(mask) {
            entry.insert(raised_to(builder, mask, MASKED)?);
        }
        Ok(self.finite[&mask])
    }

    /// `scores + mask`, on its way to [`Masks::hide`]. That does all the work of a constant with no bias.
    pub fn add(builder: &mut Builder, scores: Value, mask: Value) -> Result<Value> {
        let only_hides = is_all(builder, mask, |value| value == 0.0 || value <= MASKED);
        if only_hides && Self::may_hide(builder, mask) { Ok(scores) } else { builder.add(scores, mask) }
    }

    /// `scores`, lowered to [`HIDDEN`] where `mask` hides them. This turns infinity into a finite number.
    pub fn hide(&mut self, builder: &mut Builder, scores: Value, mask: Value) -> Result<Value> {
        if !Self::may_hide(builder, mask) {
            return Ok(scores);
        }
        if let Entry::Vacant(entry) = self.ceilings.entry(mask) {
            entry.insert(ceiling(builder, mask)?);
        }
        builder.minimum(scores, self.ceilings[&mask])
    }

    fn may_hide(builder: &Builder, mask: Value) -> bool {
        !is_all(builder, mask, |value| value > MASKED)
    }
}

/// [`HIDDEN`] where `mask` hides a key, and its negative elsewhere. Every step is exact in fp16.
fn ceiling(builder: &mut Builder, mask: Value) -> Result<Value> {
    /// From [`MASKED`] to the next fp16 number.
    const STEP: f64 = 16.0;
    if let Some(mask) = builder.constant(mask).map(Constant::to_tensor) {
        let values = mask.values().map(|value| if value <= MASKED { HIDDEN } else { -HIDDEN });
        return Ok(builder.add_constant(Tensor::from_values(mask.ty().clone(), values)));
    }
    let [floor, half, factor] =
        [MASKED, STEP / 2.0, -HIDDEN / (STEP / 2.0)].map(|value| builder.scalar_like(mask, value));
    let either = builder.clip(mask, MASKED as f32, (MASKED + STEP) as f32)?;
    let signed = builder.sub(either, floor).and_then(|above| builder.sub(above, half))?;
    builder.mul(signed, factor)
}

/// Raises the huge constants that scores or masks are made from, which would overflow before
/// [`Masks::finite`] could act: `select(keeps, scores, -1e9)` and `(1 - keeps) * -1e9`.
pub struct Fills {
    pub floor: f64,
    known: HashMap<Value, Value>,
}

impl Fills {
    pub fn raising_to(floor: f64) -> Self {
        Self { floor, known: HashMap::new() }
    }

    pub fn raised(&mut self, builder: &mut Builder, wanted: Value) -> Result<Value> {
        // No recursion, since a chain of ops may be longer than the stack is deep.
        let mut pending = vec![wanted];
        while let Some(value) = pending.pop() {
            if self.known.contains_key(&value) {
                continue;
            }
            let is_huge = |fill: &Constant| fill.to_tensor().values().any(|fill| fill < self.floor);
            let passes_fills =
                |node: &&Node| matches!(node.op, Op::Select | Op::Reshape) || scales_flags(builder, node);
            let result = match builder.producer(value).filter(passes_fills).cloned() {
                _ if !builder.ty(value).dtype.is_float() => value,
                Some(node) => {
                    match node
                        .inputs()
                        .map(|input| self.known.get(&input).copied())
                        .collect::<Option<Vec<_>>>()
                    {
                        Some(inputs) if node.inputs().eq(inputs.iter().copied()) => value,
                        Some(inputs) => builder.apply(node.op, node.operands_reading(&inputs))?[0],
                        None => {
                            pending.extend([value].into_iter().chain(node.inputs()));
                            continue;
                        }
                    }
                }
                None if builder.constant(value).is_some_and(is_huge) => {
                    raised_to(builder, value, self.floor)?
                }
                None => value,
            };
            self.known.insert(value, result);
        }
        Ok(self.known[&wanted])
    }
}

/// Whether a node multiplies a scalar by what looks like zeros and ones: a cast, or `1 - keeps`.
fn scales_flags(builder: &Builder, node: &Node) -> bool {
    let scalar = |value: Value| builder.constant(value).and_then(|constant| constant.as_scalar());
    let are_flags = |node: &Node| match node.op {
        Op::Cast => true,
        Op::Sub => scalar(builder.call(node).value("x")) == Some(1.0),
        _ => false,
    };
    node.op == Op::Mul
        && node
            .inputs()
            .all(|input| scalar(input).is_some() || builder.producer(input).is_some_and(are_flags))
}

/// 0 where a boolean mask holds, and `hidden` elsewhere.
pub fn additive_mask(builder: &mut Builder, keeps: Value, hidden: f64) -> Result<Value> {
    if let Some(constant) = builder.constant(keeps) {
        let keeps = constant.to_tensor();
        let values = keeps.values().map(|keep| if keep != 0.0 { 0.0 } else { hidden });
        return Ok(builder.add_constant(Tensor::from_values(keeps.ty().with_dtype(DType::Fp32), values)));
    }
    let [kept, hidden] = [0.0, hidden].map(|value| builder.add_constant(Tensor::scalar(DType::Fp32, value)));
    builder.select(keeps, kept, hidden)
}
