//! Random ops with random attributes. Those that the builder refuses are simply not used.

use anekit::{DType, Result};
use anekit_ir::{Kind, Op, Operand, Presence, Semantics, Shape, Tensor, Value};

use super::graphs::Draft;
use crate::support::data;

/// Real models are mostly made of these, so they come more often than the rest of their kind.
const COMMON: [Op; 8] = [Op::Add, Op::Sub, Op::Mul, Op::Mul, Op::Maximum, Op::Relu, Op::Silu, Op::Square];
/// What fp16 is worst at.
const TOUCHY: [Op; 6] = [Op::Log, Op::Exp, Op::RealDiv, Op::Floor, Op::Sin, Op::Cos];

impl Draft {
    /// A float that is made from `x`.
    pub fn random_op(&mut self, x: Value) -> Result<Value> {
        match self.random.u8(..25) {
            0..=2 => self.elementwise(x, &COMMON),
            3..=5 => self.elementwise(x, &of_kind(|kind| matches!(kind, Semantics::Unary(_)))),
            6 => self.elementwise(x, &of_kind(|kind| matches!(kind, Semantics::Binary(_)))),
            7 => self.choice(x),
            8 | 9 => self.reduction(x),
            10 | 11 => self.product(x),
            12 | 13 => self.norm(x),
            14 | 15 => self.movement(x),
            16 => self.convolution(x),
            17 => self.image(x),
            18 => self.indexing(x),
            19 => self.sequence(x),
            20..=22 => self.elementwise(x, &TOUCHY),
            23 => self.guarded(x),
            _ => self.through_another_type(x),
        }
    }

    pub fn shape_of(&self, x: Value) -> Shape {
        self.b.shape(x).into()
    }

    /// `x` with at least one axis, its shape, and one of its axes.
    pub fn along(&mut self, x: Value) -> Result<(Value, Shape, usize)> {
        let x = self.with_rank(x, self.b.ty(x).rank().max(1))?;
        Ok((x, self.shape_of(x), self.random.usize(..self.b.ty(x).rank())))
    }

    fn axes(&mut self, x: Value) -> Vec<isize> {
        let rank = self.b.ty(x).rank() as isize;
        let (first, offset) = (self.random.isize(0..rank.max(1)), self.pick(&[0, rank]));
        (0..rank)
            .filter(|&axis| axis == first || self.random.u8(..3) == 0)
            .map(|axis| axis - offset)
            .collect()
    }

    pub fn list(&mut self, len: usize, choices: &[usize]) -> Vec<usize> {
        (0..len).map(|_| self.pick(choices)).collect()
    }

    fn partner(&mut self, x: Value) -> Result<Value> {
        match self.random.u8(..8) {
            0 => Ok(self.any()),
            1 => {
                let scalar = self.pick(&[0.0, 0.5, 2.0, -1.0, 3.0]);
                Ok(self.b.scalar_like(x, scalar))
            }
            _ => {
                let shape = self.broadcast(&self.shape_of(x));
                self.operand(&shape)
            }
        }
    }

    /// Follows the op's schema, so a new op is tested with no change here.
    fn elementwise(&mut self, x: Value, ops: &[Op]) -> Result<Value> {
        let op = self.pick(ops);
        let wants_positive = [Op::Sqrt, Op::Rsqrt, Op::Log, Op::Pow].contains(&op);
        let mut operands = vec![Operand::Value(if wants_positive { self.b.abs(x)? } else { x })];
        for slot in &op.schema().slots[1..] {
            let is_optional = !matches!(slot.presence, Presence::Required);
            operands.push(match slot.kind {
                Kind::Value => Operand::Value(self.partner(x)?),
                _ if is_optional && self.random.bool() => Operand::Absent,
                Kind::Text => Operand::Attribute(Tensor::string(
                    self.pick(&["TANH_APPROXIMATION", "SIGMOID_APPROXIMATION"]),
                )),
                _ => {
                    let choices = if slot.name == "beta" { [0.5, 1.0, 6.0] } else { [0.125, 0.25, 0.5] };
                    Operand::Attribute(Tensor::scalar(self.dtype, self.pick(&choices)))
                }
            });
        }
        if matches!(operands[..], [_, Operand::Value(_)]) && self.random.u8(..3) == 0 {
            operands.reverse();
        }
        Ok(self.b.apply(op, operands)?[0])
    }

    /// A logarithm, root or quotient of a number that is kept above a small floor.
    fn guarded(&mut self, x: Value) -> Result<Value> {
        let floor = self.pick(&[1e-4, 1e-6, 1e-8, 1e-10, 1e-12]);
        let (floor, size) =
            (self.b.scalar_like(x, floor), self.elementwise(x, &[Op::Relu, Op::Abs, Op::Square])?);
        let safe = if self.random.bool() { self.b.add(size, floor)? } else { self.b.maximum(size, floor)? };
        match self.random.u8(..3) {
            0 => self.b.log(safe, 0.0),
            1 => self.b.sqrt(safe),
            _ => self.b.real_div(x, safe),
        }
    }

    fn through_another_type(&mut self, x: Value) -> Result<Value> {
        let mut other = self.b.cast(x, ["int32", "int32", "fp16", "fp32"][self.random.usize(..4)])?;
        if self.b.ty(other).dtype == DType::Int32 && self.random.bool() {
            let [factor, divisor] = [31.0, 1000.0].map(|number| self.b.scalar_like(other, number));
            other = self.b.mul(other, factor).and_then(|product| self.b.r#mod(product, divisor))?;
        }
        self.b.cast(other, self.dtype.name())
    }

    /// A comparison, used as a number or to choose between two values.
    fn choice(&mut self, x: Value) -> Result<Value> {
        let mut holds = self.elementwise(x, &[Op::Greater, Op::GreaterEqual, Op::Less, Op::LessEqual])?;
        if self.random.u8(..3) == 0 {
            let other = self.elementwise(x, &[Op::Greater, Op::Less])?;
            let op = self.pick(&[Op::LogicalAnd, Op::LogicalOr, Op::LogicalXor]);
            let other = self.b.logical_not(other)?;
            holds = self.b.apply(op, vec![Operand::Value(holds), Operand::Value(other)])?[0];
        }
        let other = self.partner(x)?;
        if self.random.u8(..4) == 0 {
            self.b.cast(holds, self.dtype.name())
        } else {
            self.b.select(holds, x, other)
        }
    }

    fn reduction(&mut self, x: Value) -> Result<Value> {
        let (axes, keeps) = (self.axes(x), self.random.bool());
        let reduced = match self.random.u8(..10) {
            0 => self.b.reduce_log_sum_exp(x, &axes, keeps)?,
            1 => self.b.abs(x).and_then(|x| self.b.reduce_log_sum(x, &axes, keeps))?,
            2 => self.b.reduce_prod(x, &axes, keeps)?,
            _ => {
                let op = self.pick(&of_kind(|kind| matches!(kind, Semantics::Reduce(_))));
                let axes: Vec<f64> = axes.iter().map(|&axis| axis as f64).collect();
                let axes = (!axes.is_empty()).then(|| data(DType::Int32, &[axes.len()], &axes));
                let keeps = Operand::Attribute(Tensor::scalar(DType::Bool, keeps.into()));
                self.b.apply(
                    op,
                    vec![Operand::Value(x), axes.map_or(Operand::Absent, Operand::Attribute), keeps],
                )?[0]
            }
        };
        if keeps && self.random.bool() { self.b.sub(x, reduced) } else { Ok(reduced) }
    }

    fn movement(&mut self, x: Value) -> Result<Value> {
        let (x, mut shape, axis) = self.along(x)?;
        let (rank, signed) = (shape.len(), axis as isize);
        match self.random.u8(..13) {
            0 | 1 => {
                let mut order: Vec<usize> = (0..rank).collect();
                self.random.shuffle(&mut order);
                self.b.transpose(x, &order)
            }
            2 => {
                let rank = self.random.usize(1..=6);
                self.with_rank(x, rank)
            }
            3 if shape.contains(&1) => self.b.squeeze(x, &[]),
            3 => self.b.expand_dims(x, &[signed]),
            4 => self.b.flatten2d(x, signed),
            5 => {
                let interleaves = self.random.u8(..4) == 0;
                shape[axis] = if interleaves { shape[axis] } else { self.pick(&[shape[axis], 1, 3]) };
                self.operand(&shape).and_then(|other| self.b.concat(&[x, other], signed, interleaves))
            }
            6 => self.operand(&shape).and_then(|other| self.b.stack(&[other, x], signed)),
            7 => {
                let reps = self.list(rank, &[1, 1, 2]);
                self.b.tile(x, &reps)
            }
            8 => {
                let begin: Shape =
                    shape.iter().map(|&extent| self.random.usize(..extent.div_ceil(2))).collect();
                let size: Shape =
                    shape.iter().zip(&begin).map(|(all, from)| self.random.usize(1..=all - from)).collect();
                self.b.slice_by_size(x, &begin, &size)
            }
            9 => {
                let steps: Vec<isize> = (0..rank).map(|_| self.pick(&[1, 1, 2, -1])).collect();
                let squeezed: Vec<bool> = (0..rank).map(|_| self.random.u8(..6) == 0).collect();
                let (zeros, whole) = (vec![0; rank], vec![true; rank]);
                self.b.slice_by_index(x, &zeros, &zeros, &steps, &whole, &whole, &squeezed)
            }
            10 => {
                let first = self.random.usize(..shape[axis]) / 2;
                let sizes = [first, 1, shape[axis] - first - 1];
                let mut parts = self.b.split(x, signed, None, &sizes[usize::from(first == 0)..])?;
                parts.reverse();
                self.b.concat(&parts, signed, false)
            }
            11 => self.b.reverse(x, &[signed]),
            _ => {
                let (pad, fill) = (self.list(2 * (rank - axis), &[0, 1, 2]), self.pick(&[0.0, 0.0, 1.5]));
                let mode = self.pick(&["constant", "reflect", "replicate"]);
                self.b.pad(x, &pad, mode, fill)
            }
        }
    }

    fn indexing(&mut self, x: Value) -> Result<Value> {
        let (x, mut shape, axis) = self.along(x)?;
        let (count, signed, flag) = (self.extent(), axis as isize, self.random.bool());
        let positions: Vec<f64> = (0..count).map(|_| self.random.usize(..shape[axis]) as f64).collect();
        let indices = match self.random.bool() {
            true => self.input_of(DType::Int32, &[count], positions)?,
            false => self.b.add_constant(data(DType::Int32, &[count], &positions)),
        };
        match self.random.u8(..7) {
            0 | 1 => self.b.gather(x, indices, signed, 0, false),
            2 => {
                shape[axis] = count;
                self.operand(&shape)
                    .and_then(|updates| self.b.scatter(x, indices, updates, signed, "add", false))
            }
            3 => self.b.cumsum(x, signed, flag, count > 3),
            4 => Ok(self.b.topk(x, count as isize, signed, flag, true, true, "int32")?[0]),
            5 => {
                let top = self.b.reduce_argmax(x, signed, true, "int32")?;
                self.b.gather_along_axis(x, top, signed, false)
            }
            _ => self.b.band_part(x, -1, 0),
        }
    }
}

fn of_kind(is_wanted: fn(Semantics) -> bool) -> Vec<Op> {
    Op::ALL.iter().copied().filter(|op| is_wanted(op.schema().semantics)).collect()
}
