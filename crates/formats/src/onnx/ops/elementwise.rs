//! Arithmetic, activations, comparisons and conversions.

use anekit_base::Result;
use anekit_ir::{Builder, DType, Value};

use super::{Binary, Entry, add_optional, along, attention, cast, many, one, scaled, with_scalar};
use crate::onnx::data;
use crate::onnx::node::{Node, refuse};

const NO_BLOCKS: &str = "8-, 16- and 32-bit integers; no `block_size`";

pub const OPS: &[Entry] = &[
    one("Abs", |b, node| b.abs(node.input(0)?)),
    one("Acos", |b, node| b.acos(node.input(0)?)),
    one("Asin", |b, node| b.asin(node.input(0)?)),
    one("Atanh", |b, node| b.atanh(node.input(0)?)),
    one("Cosh", |b, node| b.cosh(node.input(0)?)),
    one("Sinh", |b, node| b.sinh(node.input(0)?)),
    one("Tan", |b, node| b.tan(node.input(0)?)),
    one("Atan", |b, node| b.atan(node.input(0)?)),
    one("Ceil", |b, node| b.ceil(node.input(0)?)),
    one("Cos", |b, node| b.cos(node.input(0)?)),
    one("Erf", |b, node| b.erf(node.input(0)?)),
    one("Exp", |b, node| b.exp(node.input(0)?)),
    one("Floor", |b, node| b.floor(node.input(0)?)),
    one("Identity", |_, node| node.input(0)),
    one("Log", |b, node| b.log(node.input(0)?, 0.0)),
    one("Neg", |b, node| scaled(b, node.input(0)?, -1.0)),
    one("Reciprocal", |b, node| b.inverse(node.input(0)?, 0.0)),
    one("Round", |b, node| round_to_even(b, node.input(0)?)),
    one("Sign", |b, node| b.sign(node.input(0)?)),
    one("Sin", |b, node| b.sin(node.input(0)?)),
    one("Sqrt", |b, node| b.sqrt(node.input(0)?)),
    // Activations.
    one("Clip", clip),
    one("Elu", |b, node| b.elu(node.input(0)?, node.float("alpha", 1.0)?)),
    one("Gelu", |b, node| match node.choice("approximate", &["none", "tanh"])? {
        "none" => b.gelu(node.input(0)?, "EXACT"),
        _ => b.gelu(node.input(0)?, "TANH_APPROXIMATION"),
    }),
    one("HardSigmoid", |b, node| {
        b.sigmoid_hard(node.input(0)?, node.float("alpha", 0.2)?, node.float("beta", 0.5)?)
    }),
    one("HardSwish", |b, node| gated(b, node, |b, x| b.sigmoid_hard(x, 1.0 / 6.0, 0.5))),
    one("LeakyRelu", |b, node| b.leaky_relu(node.input(0)?, node.float("alpha", 0.01)?)),
    one("Mish", |b, node| gated(b, node, |b, x| b.softplus(x).and_then(|soft| b.tanh(soft)))),
    one("PRelu", prelu),
    one("Relu", |b, node| b.relu(node.input(0)?)),
    one("Selu", |b, node| {
        let unit = b.elu(node.input(0)?, node.float("alpha", 1.673_263_2)?)?;
        scaled(b, unit, node.float("gamma", 1.050_701)?.into())
    }),
    one("Sigmoid", |b, node| b.sigmoid(node.input(0)?)),
    one("Softplus", |b, node| b.softplus(node.input(0)?)),
    one("Softsign", |b, node| b.softsign(node.input(0)?)),
    one("Swish", |b, node| {
        let alpha = node.float("alpha", 1.0)?.into();
        gated(b, node, |b, x| scaled(b, x, alpha).and_then(|x| b.sigmoid(x)))
    }),
    one("Tanh", |b, node| b.tanh(node.input(0)?)),
    many("Dropout", dropout).limits("not in training mode"),
    // Two or more operands.
    one("Add", |b, node| binary(b, node, Builder::add)),
    one("Div", |b, node| binary(b, node, Builder::real_div)),
    one("Max", |b, node| fold(b, node, Builder::maximum)),
    one("Mean", |b, node| {
        let sum = fold(b, node, Builder::add)?;
        scaled(b, sum, 1.0 / node.inputs()?.len() as f64)
    }),
    one("Min", |b, node| fold(b, node, Builder::minimum)),
    one("Mod", remainder).limits("integers only"),
    one("Mul", |b, node| binary(b, node, Builder::mul)),
    one("Pow", power),
    one("Sub", |b, node| binary(b, node, Builder::sub)),
    one("Sum", |b, node| fold(b, node, Builder::add)),
    // Comparisons and logic.
    one("And", |b, node| binary(b, node, Builder::logical_and)),
    one("Equal", |b, node| binary(b, node, Builder::equal)),
    one("Greater", |b, node| binary(b, node, Builder::greater)),
    one("GreaterOrEqual", |b, node| binary(b, node, Builder::greater_equal)),
    one("IsInf", is_infinite),
    one("IsNaN", |b, node| b.not_equal(node.input(0)?, node.input(0)?)),
    one("Less", |b, node| binary(b, node, Builder::less)),
    one("LessOrEqual", |b, node| binary(b, node, Builder::less_equal)),
    one("Not", |b, node| b.logical_not(node.input(0)?)),
    one("Or", |b, node| binary(b, node, Builder::logical_or)),
    one("Where", |b, node| {
        let (condition, x, y) = (node.input(0)?, node.input(1)?, node.input(2)?);
        attention::guarded_softmax(b, condition, x, y)?.map_or_else(|| b.select(condition, x, y), Ok)
    }),
    one("Xor", |b, node| binary(b, node, Builder::not_equal)),
    // Conversions.
    one("Cast", |b, node| convert(b, node, data::dtype(node.required_int("to")? as i64)?)),
    one("CastLike", |b, node| convert(b, node, b.ty(node.input(1)?).dtype)),
    one("DequantizeLinear", dequantize).limits(NO_BLOCKS),
    one("QuantizeLinear", quantize).limits(NO_BLOCKS),
];

fn binary(b: &mut Builder, node: &Node<'_>, op: Binary) -> Result<Value> {
    op(b, node.input(0)?, node.input(1)?)
}

fn fold(b: &mut Builder, node: &Node<'_>, op: Binary) -> Result<Value> {
    let inputs = node.inputs()?;
    inputs[1..].iter().try_fold(inputs[0], |result, &next| op(b, result, next))
}

/// `x * gate(x)`.
fn gated(
    b: &mut Builder,
    node: &Node<'_>,
    gate: impl Fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let x = node.input(0)?;
    let gate = gate(b, x)?;
    b.mul(x, gate)
}

/// MIL's `round` takes halves away from zero.
fn round_to_even(b: &mut Builder, x: Value) -> Result<Value> {
    let nearest = b.round(x)?;
    let distance = b.sub(x, nearest).and_then(|difference| b.abs(difference))?;
    let is_tie = with_scalar(b, Builder::equal, distance, 0.5)?;
    let pairs = scaled(b, x, 0.5).and_then(|half| b.round(half))?;
    let even = scaled(b, pairs, 2.0)?;
    b.select(is_tie, even, nearest)
}

fn clip(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let (x, low, high) = (node.input(0)?, node.optional(1), node.optional(2));
    let known = |bound: Option<Value>| b.constant(bound?)?.as_scalar();
    if let (Some(low), Some(high), DType::Fp32 | DType::Fp16) = (known(low), known(high), b.ty(x).dtype)
        && low < high
    {
        return b.clip(x, low as f32, high as f32);
    }
    let raised = low.map_or(Ok(x), |low| b.maximum(x, low))?;
    high.map_or(Ok(raised), |high| b.minimum(raised, high))
}

fn prelu(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let x = node.input(0)?;
    let (above, below) = (b.relu(x)?, with_scalar(b, Builder::minimum, x, 0.0)?);
    let below = b.mul(below, node.input(1)?)?;
    b.add(above, below)
}

fn dropout(b: &mut Builder, node: &Node<'_>) -> Result<Vec<Value>> {
    node.ignore(&["ratio", "seed"]);
    let (x, _ratio) = (node.input(0)?, node.optional(1));
    if node.known_scalar(b, 2)?.is_some_and(|training| training != 0.0) {
        return Err(refuse("training mode"));
    }
    let mut results = vec![x];
    if node.output_count() > 1 {
        let shape = b.shape(x).to_vec();
        results.push(super::generate(b, DType::Bool, &shape, |_| 1.0)?);
    }
    Ok(results)
}

fn remainder(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let (x, y) = (node.input(0)?, node.input(1)?);
    if b.ty(x).dtype.is_float() {
        return Err(refuse("the remainder of floats"));
    }
    let quotient = if node.flag("fmod", false)? { b.real_div(x, y)? } else { b.floor_div(x, y)? };
    let whole = b.mul(quotient, y)?;
    b.sub(x, whole)
}

fn power(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let (x, y) = (node.input(0)?, node.input(1)?);
    let dtype = b.ty(x).dtype;
    let common = if dtype.is_integer() && b.ty(y).dtype.is_float() { DType::Fp32 } else { dtype };
    let (x, y) = (cast(b, x, common)?, cast(b, y, common)?);
    let result = b.pow(x, y)?;
    cast(b, result, dtype)
}

fn is_infinite(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let x = node.input(0)?;
    let (x, sought) = match (node.flag("detect_negative", true)?, node.flag("detect_positive", true)?) {
        (true, true) => (b.abs(x)?, f64::INFINITY),
        (true, false) => (x, f64::NEG_INFINITY),
        (false, true) => (x, f64::INFINITY),
        (false, false) => (x, f64::NAN),
    };
    with_scalar(b, Builder::equal, x, sought)
}

fn convert(b: &mut Builder, node: &Node<'_>, to: DType) -> Result<Value> {
    // These concern only float8.
    node.ignore(&["saturate", "round_mode"]);
    cast(b, node.input(0)?, to)
}

/// The scale and the zero point in fp32, shaped to broadcast against the first input.
fn quantization(b: &mut Builder, node: &Node<'_>) -> Result<(Value, Option<Value>)> {
    node.only("block_size", 0)?;
    node.ignore(&["axis"]);
    let rank = b.ty(node.input(0)?).rank();
    let mut spread = |operand: Value| {
        let operand = cast(b, operand, DType::Fp32)?;
        match b.ty(operand).count() {
            1 => b.reshaped(operand, &[]),
            _ => along(b, operand, node.axis(1, rank)?, rank),
        }
    };
    Ok((spread(node.input(1)?)?, node.optional(2).map(spread).transpose()?))
}

fn output_dtype(node: &Node<'_>, default: DType) -> Result<DType> {
    match node.int("output_dtype", 0)? {
        0 => Ok(default),
        code => data::dtype(code as i64),
    }
}

fn dequantize(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let (scale, zero) = quantization(b, node)?;
    let x = cast(b, node.input(0)?, DType::Fp32)?;
    let steps = zero.map_or(Ok(x), |zero| b.sub(x, zero))?;
    let result = b.mul(steps, scale)?;
    cast(b, result, output_dtype(node, b.ty(node.input(1)?).dtype)?)
}

fn quantize(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    node.ignore(&["saturate"]);
    let (scale, zero) = quantization(b, node)?;
    let dtype = output_dtype(node, node.optional(2).map_or(DType::Uint8, |zero| b.ty(zero).dtype))?;
    let x = cast(b, node.input(0)?, DType::Fp32)?;
    let steps = b.real_div(x, scale).and_then(|steps| round_to_even(b, steps))?;
    let shifted = add_optional(b, steps, zero)?;
    let limited = b.clip(shifted, dtype.range().0 as f32, dtype.range().1 as f32)?;
    cast(b, limited, dtype)
}
