//! Ops on integers: exact at their declared width, and wrapping around as in ONNX Runtime and NumPy.

use std::cell::RefCell;

use anekit_base::{Error, Result};

use crate::ops::Op;
use crate::{Array, Call, DType, Semantics, Shape, Tensor, Type};

/// f64 and f32 hold a limb exactly, and f64 a sum of a million products of two.
const LIMB_BITS: usize = 16;
pub const LIMBS: usize = 64 / LIMB_BITS;

/// A part of a number's magnitude, with its sign. So the higher limbs of a small number are zero.
pub fn limb(value: i128, index: usize) -> i32 {
    (value.unsigned_abs() >> (LIMB_BITS * index)) as u16 as i32 * value.signum() as i32
}

/// What a limb, or a sum of such, adds to a number.
pub fn of_limb(limb: f64, index: usize) -> i128 {
    (limb as i128) << (LIMB_BITS * index)
}

/// A dense tensor of integers or booleans.
pub struct Integers {
    pub shape: Shape,
    pub data: Vec<i128>,
}

impl Integers {
    pub fn of(tensor: &Tensor) -> Self {
        Self { shape: tensor.shape().into(), data: tensor.integers().collect() }
    }

    pub fn to_tensor(&self, dtype: DType) -> Tensor {
        Tensor::from_integers(Type::new(dtype, &self.shape), self.data.iter().copied())
    }

    fn array(&self, convert: impl Fn(i128) -> f64) -> Array {
        Array { shape: self.shape.clone(), data: self.data.iter().map(|&value| convert(value)).collect() }
    }

    /// Each element's own position.
    fn positions(&self) -> Array {
        Array { shape: self.shape.clone(), data: (0..self.data.len()).map(|at| at as f64).collect() }
    }

    fn broadcast(&self, shape: &[usize]) -> Vec<i128> {
        match (&self.data[..], shape.iter().product()) {
            (data, count) if data.len() == count => data.to_vec(),
            (&[only], count) => vec![only; count],
            (data, _) => {
                let positions = self.positions();
                Array::from_fn(shape, |index| positions.at(index))
                    .data
                    .iter()
                    .map(|&at| data[at as usize])
                    .collect()
            }
        }
    }

    fn limbs_in_use(&self) -> usize {
        let bits = self.data.iter().fold(1, |all, value| all | value.unsigned_abs()).ilog2();
        bits as usize / LIMB_BITS + 1
    }
}

impl Call<'_> {
    /// For each input, whether the op computes with it, and does not merely choose by it.
    pub fn data_inputs(self) -> Vec<bool> {
        let slots = self.op.schema().slots.iter().zip(self.operands);
        let is_data = |name| !["indices", "cond", "ref_tensor"].contains(&name);
        slots.flat_map(|(slot, operand)| operand.values().iter().map(move |_| is_data(slot.name))).collect()
    }

    /// Whether each element of its results is one of its operands', or zero.
    pub fn only_moves(self) -> bool {
        match (self.op, self.op.schema().semantics) {
            (_, Semantics::Reshape(_) | Semantics::Windows(_)) => true,
            (Op::Scatter | Op::ScatterAlongAxis | Op::ScatterNd, _) => self.text("mode") == "update",
            (Op::Transpose | Op::Concat | Op::Stack | Op::Tile | Op::Select | Op::Fill | Op::FillLike, _) => {
                true
            }
            (op, _) => {
                matches!(op, Op::Gather | Op::GatherAlongAxis | Op::GatherNd | Op::SliceUpdate | Op::BandPart)
            }
        }
    }

    /// Whether it reads integers, and neither reads nor gives a float. `result` is its first one's type.
    pub fn is_on_integers(self, result: &Type) -> bool {
        let inputs = || {
            self.operands.iter().flat_map(|operand| operand.values()).map(|&value| self.graph.ty(value).dtype)
        };
        !result.dtype.is_float()
            && self.op != Op::Shape
            && !inputs().any(DType::is_float)
            && inputs().zip(self.data_inputs()).any(|(dtype, is_data)| is_data && dtype.is_integer())
    }

    /// The results of an op that [`Call::is_on_integers`].
    pub fn on_integers(self, inputs: &[Integers]) -> Result<Vec<Integers>> {
        let (types, x) = (self.infer()?, &inputs[0]);
        let pairs =
            || inputs[0].broadcast(&types[0].shape).into_iter().zip(inputs[1].broadcast(&types[0].shape));
        let results = match (self.op, self.op.schema().semantics) {
            (_, Semantics::Binary(_)) => {
                vec![pairs().map(|(x, y)| binary(self.op, x, y)).collect::<Result<_>>()?]
            }
            (Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor, _) => self.in_f64(inputs)?,
            (_, Semantics::Compare(test)) => {
                vec![pairs().map(|(x, y)| test((x - y) as f64, 0.0).into()).collect()]
            }
            (Op::Cast, _) => vec![x.data.clone()],
            (Op::Abs, _) => vec![x.data.iter().map(|x| x.abs()).collect()],
            (Op::Sign, _) => vec![x.data.iter().map(|x| x.signum()).collect()],
            (Op::Relu, _) => vec![x.data.iter().map(|&x| x.max(0)).collect()],
            (Op::Square, _) => vec![x.data.iter().map(|&x| x.wrapping_mul(x)).collect()],
            (Op::ReduceProd, _) | (_, Semantics::Reduce(_)) => vec![self.reduced(x)?],
            (Op::ReduceArgmax | Op::ReduceArgmin | Op::Argsort | Op::Topk, _) => self.by_ranks(x)?,
            (Op::Matmul, _) => vec![self.multiplied(x, &inputs[1], types[0].count())?],
            (Op::Scatter | Op::ScatterAlongAxis | Op::ScatterNd, _) if self.text("mode") == "add" => {
                self.by_limbs(inputs, &types)?
            }
            (op, _) if op == Op::Cumsum || self.only_moves() => self.by_limbs(inputs, &types)?,
            _ => self.in_f64(inputs)?,
        };
        let wrapped = |(data, ty): (Vec<i128>, Type)| Integers {
            data: data.into_iter().map(|value| ty.dtype.wrap(value)).collect(),
            shape: ty.shape,
        };
        Ok(results.into_iter().zip(types).map(wrapped).collect())
    }

    fn reduced(self, x: &Integers) -> Result<Vec<i128>> {
        let results = RefCell::new(Vec::new());
        x.positions().reduce(&self.axes()?, |positions| {
            let members = || positions.iter().map(|&at| x.data[at as usize]);
            let squares = || members().map(|x| x.wrapping_mul(x)).fold(0, i128::wrapping_add);
            results.borrow_mut().push(match self.op {
                Op::ReduceMax => members().fold(i128::MIN, i128::max),
                Op::ReduceMin => members().fold(i128::MAX, i128::min),
                Op::ReduceProd => members().fold(1, i128::wrapping_mul),
                Op::ReduceMean => members().sum::<i128>() / positions.len() as i128,
                Op::ReduceL1Norm => members().map(i128::abs).sum(),
                Op::ReduceL2Norm => (squares() as u128).isqrt() as i128,
                Op::ReduceSumSquare => squares(),
                _ => members().sum(),
            });
            0.0
        });
        Ok(results.into_inner())
    }

    /// For ops that depend only on the order of the elements.
    fn by_ranks(self, x: &Integers) -> Result<Vec<Vec<i128>>> {
        let mut sorted = x.data.clone();
        sorted.sort_unstable();
        let ranks = x.array(|value| sorted.partition_point(|&other| other < value) as f64);
        let result = |(index, array): (usize, Array)| {
            let holds_values = self.op == Op::Topk && index == 0;
            array.data.iter().map(|&at| if holds_values { sorted[at as usize] } else { at as i128 }).collect()
        };
        Ok(self.unrounded_reference(&[ranks])?.into_iter().enumerate().map(result).collect())
    }

    /// For ops that are linear in their data.
    fn by_limbs(self, inputs: &[Integers], types: &[Type]) -> Result<Vec<Vec<i128>>> {
        let mut totals: Vec<Vec<i128>> = types.iter().map(|ty| vec![0; ty.count()]).collect();
        for index in 0..inputs.iter().map(Integers::limbs_in_use).max().unwrap_or(1) {
            let part = |(input, is_data): (&Integers, bool)| {
                input.array(|value| if is_data { limb(value, index).into() } else { value as f64 })
            };
            let parts: Vec<Array> = inputs.iter().zip(self.data_inputs()).map(part).collect();
            for (totals, result) in totals.iter_mut().zip(self.unrounded_reference(&parts)?) {
                totals.iter_mut().zip(result.data).for_each(|(total, limb)| *total += of_limb(limb, index));
            }
        }
        Ok(totals)
    }

    fn multiplied(self, x: &Integers, y: &Integers, count: usize) -> Result<Vec<i128>> {
        let (mut totals, part) =
            (vec![0i128; count], |all: &Integers, at| all.array(|value| limb(value, at).into()));
        for left in 0..x.limbs_in_use() {
            for right in 0..y.limbs_in_use().min(LIMBS - left) {
                let sums = self.unrounded_reference(&[part(x, left), part(y, right)])?.swap_remove(0);
                totals
                    .iter_mut()
                    .zip(sums.data)
                    .for_each(|(total, sum)| *total += of_limb(sum, left + right));
            }
        }
        Ok(totals)
    }

    fn in_f64(self, inputs: &[Integers]) -> Result<Vec<Vec<i128>>> {
        let operands: Vec<Array> = inputs.iter().map(|input| input.array(|value| value as f64)).collect();
        let results = self.unrounded_reference(&operands)?;
        if operands
            .iter()
            .chain(&results)
            .flat_map(|array| &array.data)
            .any(|value| value.abs() >= 2f64.powi(53))
        {
            let cause = format!("{} is not implemented for integers from 2^53 up", self.op);
            return Err(Error::unsupported(cause, "keep its operands and results smaller"));
        }
        Ok(results.iter().map(|array| array.data.iter().map(|&value| value as i128).collect()).collect())
    }
}

fn binary(op: Op, x: i128, y: i128) -> Result<i128> {
    let floor = || x / y - i128::from(x % y != 0 && (x < 0) != (y < 0));
    Ok(match op {
        Op::Add => x + y,
        Op::Sub => x - y,
        Op::Mul => x.wrapping_mul(y),
        Op::Maximum => x.max(y),
        Op::Minimum => x.min(y),
        Op::Pow if y < 0 => {
            if x.abs() == 1 {
                x.pow((y & 1) as u32)
            } else {
                0
            }
        }
        // Modulo 2^64, odd numbers repeat with a period that divides 2^62, and even ones become 0.
        Op::Pow => x
            .wrapping_pow(1 << 31)
            .wrapping_pow((y >> 31) as u32)
            .wrapping_mul(x.wrapping_pow(y as u32 & 0x7FFF_FFFF)),
        _ if y == 0 => {
            return Err(Error::invalid(
                format!("{op} divides the integer {x} by zero"),
                "keep the divisor from being 0",
            ));
        }
        Op::FloorDiv => floor(),
        Op::Mod => x - floor() * y,
        _ => x / y,
    })
}
