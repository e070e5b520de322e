//! Plans the elementwise ops, with the chip's edge cases.

use anekit_base::Result;
use anekit_ir::{Call, DType, Node, Op, Value};
use anekit_kernels::{self as kernels, Arithmetic, Binary, Table, Unary, View};

use super::Planner;
use crate::Mode;
use crate::step::Place;

/// From here up `softplus` gives 0. It is where `exp` reaches 32768, and "about 10.4" was measured.
const SOFTPLUS_CLIFF: f64 = 10.397;
/// The largest magnitude that survives the chip's narrow data path.
const NARROW_PATH_LIMIT: f32 = 4094.0;

impl Planner<'_> {
    pub(super) fn unary_op(&mut self, call: Call<'_>, function: fn(f64, [f64; 2]) -> f64) -> Result<Place> {
        let (x, dtype) = (self.clean_operand(call, "x")?, call.ty("x").dtype);
        let on_chip = self.mode != Mode::Float;
        let parameters =
            call.parameters()?.map(|value| if on_chip { DType::Fp16.round(value) } else { value });
        let plain = move |x: f64| function(x, parameters);
        let kernel = match call.op {
            _ if !dtype.is_float() => return self.map(x, dtype, plain),
            op if on_chip && table_of(op).is_some() => return self.looked_up(call, x, parameters[0]),
            Op::Abs => Unary::Abs,
            Op::Erf => Unary::Erf,
            Op::Exp => Unary::Exp,
            Op::Gelu if parameters[0] == 0.0 => Unary::Gelu,
            Op::Gelu if parameters[0] == 1.0 => Unary::GeluTanh,
            Op::Relu => Unary::Relu,
            Op::Sigmoid => Unary::Sigmoid,
            Op::Silu => Unary::Silu,
            Op::Tanh => Unary::Tanh,
            Op::Square => return self.binary(self.mode.arithmetic(), Binary::Mul, x.clone(), x),
            Op::Clip => return self.clipped(x, parameters),
            Op::Relu6 => return self.clipped(x, [0.0, 6.0]),
            Op::LinearActivation => {
                let line =
                    self.with_scalars(x, [(Binary::Mul, parameters[0]), (Binary::Add, parameters[1])])?;
                return self.rounded(line, dtype);
            }
            Op::SigmoidHard => {
                let line =
                    self.with_scalars(x, [(Binary::Mul, parameters[0]), (Binary::Add, parameters[1])])?;
                return self.clipped(line, [0.0, 1.0]);
            }
            Op::LeakyRelu if parameters[0] > 0.0 && parameters[0] < 1.0 => {
                let leak = self.with_scalars(x.clone(), [(Binary::Mul, parameters[0])])?;
                return self.ordered_binary(self.mode.arithmetic(), Binary::Max, x, leak);
            }
            Op::Softplus if on_chip => {
                return self.map(x, dtype, move |x| if x >= SOFTPLUS_CLIFF { 0.0 } else { plain(x) });
            }
            Op::Round if on_chip => return self.map(x, dtype, round_on_chip),
            _ => return self.map(x, dtype, plain),
        };
        self.in_memory_order([x], |planner, [x]| planner.unary(planner.mode.arithmetic(), kernel, x))
    }

    fn looked_up(&mut self, call: Call<'_>, mut x: Place, epsilon: f64) -> Result<Place> {
        if matches!(call.op, Op::Log | Op::Rsqrt | Op::Inverse) && epsilon != 0.0 {
            let epsilon = self.scalar(epsilon as f32);
            x = self.ordered_binary(Arithmetic::Chip, Binary::Add, x, epsilon)?;
        }
        let table = Unary::Table(table_of(call.op).expect("the op has a table"));
        self.in_memory_order([x], |planner, [x]| planner.unary(Arithmetic::Chip, table, x))
    }

    /// Combines `x` with one scalar after another, in fp32.
    fn with_scalars<const N: usize>(&mut self, x: Place, ops: [(Binary<'static>, f64); N]) -> Result<Place> {
        ops.into_iter().try_fold(x, |x, (op, value)| {
            let value = self.scalar(value as f32);
            self.ordered_binary(Arithmetic::Float, op, x, value)
        })
    }

    fn clipped(&mut self, x: Place, [low, high]: [f64; 2]) -> Result<Place> {
        let (raised, high) = (self.with_scalars(x, [(Binary::Max, low)])?, self.scalar(high as f32));
        self.ordered_binary(self.mode.arithmetic(), Binary::Min, raised, high)
    }

    /// [`Planner::binary`] in the memory order of `x`.
    fn ordered_binary(
        &mut self,
        arithmetic: Arithmetic,
        op: Binary<'static>,
        x: Place,
        y: Place,
    ) -> Result<Place> {
        let y = y.with(y.layout.broadcast(x.shape()));
        self.in_memory_order([x, y], |planner, [x, y]| planner.binary(arithmetic, op, x, y))
    }

    pub(super) fn quantize(&mut self, call: Call<'_>, dtype: DType) -> Result<Place> {
        let mut spread = |name: &str| match call.optional(name) {
            Some(value) => {
                self.clean(value).and_then(|place| self.reshaped(place, &call.quantization_shape(name)?))
            }
            None => Ok(self.scalar(0.0)),
        };
        let (scale, zero, x) = (spread("scale")?, spread("zero_point")?, self.clean_operand(call, "input")?);
        let steps = self.binary(Arithmetic::Float, Binary::Div, x, scale)?;
        let zero = zero.with(zero.layout.broadcast(steps.shape()));
        self.zip(steps, zero, dtype, |steps, zero| steps.round_ties_even() + zero)
    }

    pub(super) fn binary_op(
        &mut self,
        call: Call<'_>,
        shape: &[usize],
        function: fn(f64, f64) -> f64,
    ) -> Result<Place> {
        if let Some(unscaled) = self.dropped_scale(call) {
            return self.clean(unscaled).and_then(|place| self.reshaped(place, shape));
        }
        let ([x, y], dtype) = (self.broadcast_operands(call, ["x", "y"], shape)?, call.ty("x").dtype);
        let kernel = match call.op {
            _ if !dtype.is_float() => None,
            Op::Add => Some(Binary::Add),
            Op::Sub => Some(Binary::Sub),
            Op::Mul => Some(Binary::Mul),
            Op::RealDiv => Some(Binary::Div),
            Op::Maximum => Some(Binary::Max),
            Op::Minimum => Some(Binary::Min),
            _ => None,
        };
        match kernel {
            Some(kernel) => self.in_memory_order([x, y], |planner, [x, y]| {
                planner.binary(planner.mode.arithmetic(), kernel, x, y)
            }),
            None => self.zip(x, y, dtype, function),
        }
    }

    /// Plans an elementwise op so that its result lies in memory as its fullest operand does, which
    /// keeps an image's channels contiguous.
    pub(super) fn in_memory_order<const N: usize>(
        &mut self,
        operands: [Place; N],
        plan: impl FnOnce(&mut Self, [Place; N]) -> Result<Place>,
    ) -> Result<Place> {
        let is_full = |place: &&Place| {
            place
                .shape()
                .iter()
                .zip(&place.layout.strides)
                .all(|(&extent, &stride)| extent == 1 || stride > 0)
        };
        let mut order: Vec<usize> = (0..operands[0].shape().len()).collect();
        if let Some(full) = operands.iter().find(is_full) {
            order.sort_by_key(|&axis| {
                std::cmp::Reverse(if full.shape()[axis] == 1 {
                    usize::MAX
                } else {
                    full.layout.strides[axis]
                })
            });
        }
        let mut inverse = order.clone();
        order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
        let result = plan(self, operands.map(|place| place.with(place.layout.permuted(&order))))?;
        Ok(result.with(result.layout.permuted(&inverse)))
    }

    /// The operand that the chip returns unscaled, if this is a rounding times a scalar.
    fn dropped_scale(&self, call: Call<'_>) -> Option<Value> {
        let (x, y) = (call.value("x"), call.value("y"));
        let is_hit = |&(rounded, scale): &(Value, Value)| {
            self.drops_scale(rounded)
                && self.graph.constant(scale).is_some_and(|scale| scale.ty().count() == 1)
        };
        [(x, y), (y, x)].into_iter().find(is_hit).filter(|_| call.op == Op::Mul).map(|(rounded, _)| rounded)
    }

    /// Whether the chip would not multiply this value by a scalar.
    pub(super) fn drops_scale(&self, value: Value) -> bool {
        let is_rounding = |node: &Node| matches!(node.op, Op::Floor | Op::Ceil | Op::Round);
        self.mode.quirks().rounding_drops_scale && self.graph.producer(value).is_some_and(is_rounding)
    }

    pub(super) fn compare(
        &mut self,
        call: Call<'_>,
        shape: &[usize],
        test: fn(f64, f64) -> bool,
    ) -> Result<Place> {
        let [x, y] = self.broadcast_operands(call, ["x", "y"], shape)?;
        self.zip(x, y, DType::Bool, move |x, y| test(x, y).into())
    }

    pub(super) fn select(&mut self, call: Call<'_>, shape: &[usize]) -> Result<Place> {
        let operands = self.broadcast_operands(call, ["cond", "a", "b"], shape)?;
        let width = shape.last().copied().unwrap_or(1);
        self.compute(operands, shape, move |_, views, out| {
            for (row, out) in out.chunks_exact_mut(width).enumerate() {
                let [cond, a, b] = [0, 1, 2].map(|operand| row_of(views[operand], row));
                for (at, out) in out.iter_mut().enumerate() {
                    *out = if cond(at) != 0.0 { a(at) } else { b(at) };
                }
            }
        })
    }

    pub(super) fn cast(&mut self, value: Value, dtype: DType) -> Result<Place> {
        let x = self.clean(value)?;
        self.rounded(x, dtype)
    }

    /// Makes fp32 results values of `dtype`, as far as the mode rounds between ops.
    pub(super) fn rounded(&mut self, x: Place, dtype: DType) -> Result<Place> {
        match self.mode {
            _ if !dtype.is_float() => self.map(x, dtype, |x| x),
            Mode::Float => Ok(x),
            Mode::Chip(_) => {
                self.in_memory_order([x], |planner, [x]| planner.unary(Arithmetic::Chip, Unary::Identity, x))
            }
        }
    }

    /// What the chip's narrow data path makes of a tensor.
    pub(super) fn through_narrow_path(&mut self, x: Place) -> Result<Place> {
        let x = self.copied(x)?;
        let limit = |x: f32| if x.abs() > NARROW_PATH_LIMIT { f32::INFINITY.copysign(x) } else { x };
        self.compute([x.clone()], x.shape(), move |_, views, out| {
            out.iter_mut()
                .enumerate()
                .for_each(|(position, out)| *out = limit(views[0].elements.get(position)));
        })
    }

    pub(super) fn unary(&mut self, arithmetic: Arithmetic, op: Unary<'static>, x: Place) -> Result<Place> {
        self.compute([x.clone()], x.shape(), move |pool, views, out| {
            kernels::unary(pool, arithmetic, op, views[0], out)
        })
    }

    /// `y` broadcasts to the shape of `x`.
    pub(super) fn binary(
        &mut self,
        arithmetic: Arithmetic,
        op: Binary<'static>,
        x: Place,
        y: Place,
    ) -> Result<Place> {
        self.compute(
            [x.clone(), y.with(y.layout.broadcast(x.shape()))],
            x.shape(),
            move |pool, views, out| {
                kernels::binary(pool, arithmetic, op, views[0], views[1], out);
            },
        )
    }

    /// Applies a scalar function whose results are of `dtype`.
    pub(super) fn map(
        &mut self,
        x: Place,
        dtype: DType,
        function: impl Fn(f64) -> f64 + Send + Sync + 'static,
    ) -> Result<Place> {
        let arithmetic = self.arithmetic_for(dtype);
        self.compute([x.clone()], x.shape(), move |pool, views, out| {
            kernels::unary(
                pool,
                arithmetic,
                Unary::Scalar(&|x| narrow(function(x.into()), dtype)),
                views[0],
                out,
            );
        })
    }

    fn zip(
        &mut self,
        x: Place,
        y: Place,
        dtype: DType,
        function: impl Fn(f64, f64) -> f64 + Send + Sync + 'static,
    ) -> Result<Place> {
        let arithmetic = self.arithmetic_for(dtype);
        self.compute([x.clone(), y], x.shape(), move |pool, views, out| {
            let pair = |x: f32, y: f32| narrow(function(x.into(), y.into()), dtype);
            kernels::binary(pool, arithmetic, Binary::Scalar(&pair), views[0], views[1], out);
        })
    }

    fn broadcast_operands<const N: usize>(
        &mut self,
        call: Call<'_>,
        names: [&str; N],
        shape: &[usize],
    ) -> Result<[Place; N]> {
        let mut places = Vec::new();
        for name in names {
            let place = self.clean_operand(call, name)?;
            places.push(place.with(place.layout.broadcast(shape)));
        }
        Ok(places.try_into().expect("there is a place for each name"))
    }
}

/// The chip has tables for more ops, of which nothing is published.
fn table_of(op: Op) -> Option<Table> {
    Some(match op {
        Op::Cos => Table::Cos,
        Op::Erf => Table::Erf,
        Op::Exp => Table::Exp,
        Op::Exp2 => Table::Exp2,
        Op::Gelu => Table::Gelu,
        Op::Inverse => Table::Inverse,
        Op::Log => Table::Log,
        Op::Rsqrt => Table::Rsqrt,
        Op::Sigmoid => Table::Sigmoid,
        Op::Silu => Table::Silu,
        Op::Sin => Table::Sin,
        Op::Sqrt => Table::Sqrt,
        Op::Tanh => Table::Tanh,
        _ => return None,
    })
}

/// The half is added in fp16, so the result is one too large from 1024 to 2047, and just below a half.
fn round_on_chip(x: f64) -> f64 {
    f64::from(kernels::mac::round_ties_away(x.abs() + 0.5)).floor().copysign(x)
}

/// Reads one row along the last axis.
fn row_of(view: View<'_>, mut row: usize) -> impl Fn(usize) -> f32 {
    let mut axes = view.layout.shape.iter().zip(&view.layout.strides).rev();
    let (mut start, step) = (view.layout.offset, axes.next().map_or(0, |(_, &stride)| stride));
    for (extent, stride) in axes {
        (start, row) = (start + row % extent * stride, row / extent);
    }
    move |at| view.elements.get(start + at * step)
}

fn narrow(value: f64, dtype: DType) -> f32 {
    (if dtype.is_float() { value } else { dtype.round(value) }) as f32
}
