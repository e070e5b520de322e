//! Any op of MIL, by its name.

use anekit_ir::{Op, Type};

use super::{Graph, Value};
use crate::{DType, Error, Result};

/// What [`Graph::op`] gives an op. A constant [`Value`] serves as any setting but text.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Operand<'a> {
    /// A tensor.
    Value(Value),
    /// Several tensors, as `stack` takes.
    Values(&'a [Value]),
    /// A setting such as an axis.
    Int(i32),
    /// A setting such as strides.
    Ints(&'a [i32]),
    /// A setting such as `keep_dims`.
    Flag(bool),
    /// A setting such as `squeeze_mask`.
    Flags(&'a [bool]),
    /// A setting such as `epsilon`.
    Real(f32),
    /// A setting such as a mode.
    Text(&'a str),
}

impl Graph {
    /// Adds any op of `docs/ops.md`, with operands by name, and gives its results. Most ops have one.
    ///
    /// ```
    /// # use anekit::{DType, graph::{Graph, Operand}};
    /// # let mut graph = Graph::new();
    /// # let x = graph.input("x", DType::Fp32, &[3])?;
    /// let y = graph.op("leaky_relu", &[("x", Operand::Value(x)), ("alpha", Operand::Real(0.1))])?[0];
    /// # Ok::<(), anekit::Error>(())
    /// ```
    pub fn op(&mut self, name: &str, operands: &[(&str, Operand<'_>)]) -> Result<Vec<Value>> {
        let op = Op::from_name(name).filter(|op| !op.is_composite()).ok_or_else(|| {
            Error::unsupported(format!("there is no op `{name}`"), "use one that docs/ops.md lists")
        })?;
        let slots: Vec<&str> = op.schema().slots.iter().map(|slot| slot.name).collect();
        let mut filled = vec![anekit_ir::Operand::Absent; slots.len()];
        for &(slot, operand) in operands {
            let position = slots.iter().position(|&own| own == slot).ok_or_else(|| {
                Error::invalid(
                    format!("{op} has no operand `{slot}`"),
                    format!("it takes {}", slots.join(", ")),
                )
            })?;
            if filled[position] != anekit_ir::Operand::Absent {
                return Err(Error::invalid(format!("{op} is given `{slot}` twice"), "give it once"));
            }
            filled[position] = self.own_operand(operand)?;
        }
        Ok(self.builder.apply(op, filled)?.into_iter().map(|value| self.wrap(value)).collect())
    }

    fn own_operand(&self, operand: Operand<'_>) -> Result<anekit_ir::Operand> {
        use anekit_ir::Tensor;
        Ok(anekit_ir::Operand::Attribute(match operand {
            Operand::Value(value) => return self.identity.own(value).map(anekit_ir::Operand::Value),
            Operand::Values(values) => return self.identity.own_all(values).map(anekit_ir::Operand::Values),
            Operand::Int(int) => Tensor::scalar(DType::Int32, int.into()),
            Operand::Ints(ints) => list(DType::Int32, ints),
            Operand::Flag(flag) => Tensor::scalar(DType::Bool, flag.into()),
            Operand::Flags(flags) => list(DType::Bool, flags),
            Operand::Real(real) => Tensor::scalar(DType::Fp32, real.into()),
            Operand::Text(text) => Tensor::string(text),
        }))
    }
}

fn list<T: Copy + Into<f64>>(dtype: DType, entries: &[T]) -> anekit_ir::Tensor {
    anekit_ir::Tensor::from_values(
        Type::new(dtype, &[entries.len()]),
        entries.iter().map(|&entry| entry.into()),
    )
}
