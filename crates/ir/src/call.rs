//! An op's operands by name.

use anekit_base::{Error, Result};

use crate::{Constant, DType, Graph, Kind, Op, Operand, Shape, Tensor, Type, Value};

/// An op with its operands. Asking for a name that the op does not declare is a bug, and panics.
#[derive(Clone, Copy)]
pub struct Call<'g> {
    pub graph: &'g Graph,
    pub op: Op,
    pub operands: &'g [Operand],
}

/// An error in an op's operands.
pub(crate) fn mistake(cause: impl Into<String>) -> Error {
    Error::invalid(cause, "correct the op's operands")
}

/// An axis counted from the front or, if negative, from the back.
pub(crate) fn resolve_axis(axis: isize, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { axis.saturating_add_unsigned(rank) } else { axis };
    usize::try_from(resolved)
        .ok()
        .filter(|&resolved| resolved < rank)
        .ok_or_else(|| mistake(format!("there is no axis {axis} in a tensor of rank {rank}")))
}

pub(crate) fn resolve_axes(axes: &[isize], rank: usize) -> Result<Shape> {
    let mut resolved = Shape::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        if resolved.contains(&axis) {
            return Err(mistake(format!("axis {axis} is named twice in {axes:?}")));
        }
        resolved.push(axis);
    }
    Ok(resolved)
}

/// The shape that two shapes broadcast to, as in numpy.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Result<Shape> {
    let rank = a.len().max(b.len());
    let extent =
        |shape: &[usize], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1, |at| shape[at]);
    (0..rank)
        .map(|axis| match (extent(a, axis), extent(b, axis)) {
            (1, extent) | (extent, 1) => Ok(extent),
            (left, right) if left == right => Ok(left),
            _ => Err(mistake(format!("the shapes {a:?} and {b:?} do not broadcast"))),
        })
        .collect()
}

impl<'g> Call<'g> {
    pub fn operand(self, name: &str) -> &'g Operand {
        let position = self.op.schema().slots.iter().position(|slot| slot.name == name);
        &self.operands[position.unwrap_or_else(|| panic!("{} declares no operand {name}", self.op))]
    }

    pub fn values(self, name: &str) -> &'g [Value] {
        self.operand(name).values()
    }

    pub fn value(self, name: &str) -> Value {
        self.values(name)[0]
    }

    pub fn optional(self, name: &str) -> Option<Value> {
        self.values(name).first().copied()
    }

    pub fn ty(self, name: &str) -> &'g Type {
        self.graph.ty(self.value(name))
    }

    pub fn shape(self, name: &str) -> &'g [usize] {
        &self.ty(name).shape
    }

    pub fn constant(self, name: &str) -> Option<&'g Constant> {
        self.graph.constant(self.optional(name)?)
    }

    pub fn attribute(self, name: &str) -> Option<&'g Tensor> {
        match self.operand(name) {
            Operand::Attribute(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// An attribute that is required.
    pub(crate) fn data(self, name: &str) -> &'g Tensor {
        self.attribute(name).expect("the operand is required")
    }

    /// Empty if the operand is absent. Flags read as 0 and 1.
    pub fn ints(self, name: &str) -> Vec<isize> {
        self.attribute(name).iter().flat_map(|tensor| tensor.values()).map(|value| value as isize).collect()
    }

    /// [`Call::ints`] that must be at least `lowest`.
    pub fn sizes(self, name: &str, lowest: usize) -> Result<Shape> {
        let ints = self.ints(name);
        let size = |&int: &isize| usize::try_from(int).ok().filter(|&size| size >= lowest);
        let sizes: Option<Shape> = ints.iter().map(size).collect();
        sizes.ok_or_else(|| mistake(format!("`{name}` is {ints:?}, but must be at least {lowest}")))
    }

    pub fn real(self, name: &str) -> f64 {
        self.attribute(name).map_or(0.0, |tensor| tensor.get(0))
    }

    pub fn int(self, name: &str) -> isize {
        self.real(name) as isize
    }

    pub fn flag(self, name: &str) -> bool {
        self.real(name) != 0.0
    }

    pub fn text(self, name: &str) -> &'g str {
        self.attribute(name).and_then(Tensor::as_str).unwrap_or_default()
    }

    /// The operand `axis`, in a tensor of the given rank.
    pub fn axis(self, rank: usize) -> Result<usize> {
        resolve_axis(self.int("axis"), rank)
    }

    /// The operand `axes` as ascending axes of `x`; all of them if it is absent.
    pub fn axes(self) -> Result<Shape> {
        let rank = self.ty("x").rank();
        let mut axes = match self.attribute("axes") {
            Some(_) => resolve_axes(&self.ints("axes"), rank)?,
            None => (0..rank).collect(),
        };
        axes.sort_unstable();
        Ok(axes)
    }

    /// A unary op's attributes as numbers: its reals in order, or the index of its `mode`.
    pub fn parameters(self) -> Result<[f64; 2]> {
        let mut parameters = [0.0; 2];
        for (slot, parameter) in self.op.schema().slots[1..].iter().zip(&mut parameters) {
            *parameter = match slot.kind {
                Kind::Text => self.choice(slot.name, &crate::ops::GELU_MODES)? as f64,
                _ => self.real(slot.name),
            };
        }
        Ok(parameters)
    }

    /// The position of a text operand among the values that we implement.
    pub(crate) fn choice(self, name: &str, choices: &[&str]) -> Result<usize> {
        let text = self.text(name);
        choices.iter().position(|choice| choice.eq_ignore_ascii_case(text)).ok_or_else(|| {
            Error::unsupported(
                format!("`{name}` is {text:?}, which is not implemented"),
                format!("use one of {}", choices.join(", ")),
            )
        })
    }

    pub(crate) fn numeric(self, name: &str) -> Result<&'g Type> {
        match self.ty(name) {
            ty if ty.dtype == DType::Bool => {
                Err(mistake(format!("`{name}` is {ty}, not a tensor of numbers")))
            }
            ty => Ok(ty),
        }
    }

    /// Checks that `value` has the element type of the operand `like`. A float constant of another
    /// width passes, since MIL allows that for weights and hand-written programs rely on it.
    pub(crate) fn expect_alike(self, like: &str, value: Value) -> Result<()> {
        let (expected, found) = (self.ty(like).dtype, self.graph.ty(value).dtype);
        if expected == found
            || expected.is_float() && found.is_float() && self.graph.constant(value).is_some()
        {
            return Ok(());
        }
        Err(Error::invalid(
            format!("`{like}` is {expected} but another operand is {found}"),
            "cast one of them",
        ))
    }

    pub(crate) fn broadcast_alike(self, a: &str, b: &str) -> Result<Shape> {
        self.expect_alike(a, self.value(b))?;
        broadcast(self.shape(a), self.shape(b))
    }
}
