//! The geometry and definition of `lstm` and `gru`.

use anekit_base::{Error, Result};

use super::elementwise::{max, sigmoid};
use crate::call::mistake;
use crate::{Array, Call, Op, Parts, Semantics};

/// One direction of a recurrent op: the names of its operands.
#[derive(Clone, Copy, Debug)]
pub struct Sweep {
    pub weight_ih: &'static str,
    pub weight_hh: &'static str,
    pub bias: Option<&'static str>,
    pub peephole: Option<&'static str>,
    pub backwards: bool,
}

#[derive(Clone, Debug)]
pub struct Recurrence {
    pub steps: usize,
    pub batch: usize,
    pub hidden: usize,
    /// The rows of each weight: `hidden` for each gate.
    pub gates: usize,
    pub sweeps: Vec<Sweep>,
    is_lstm: bool,
    /// For the gates, the candidate and an LSTM's output.
    activations: [fn(f64) -> f64; 3],
}

fn activation(call: Call<'_>, name: &str) -> Result<fn(f64) -> f64> {
    let functions: [fn(f64) -> f64; 4] = [sigmoid, f64::tanh, |x| max(x, 0.0), |x| x];
    Ok(functions[call.choice(name, &["sigmoid", "tanh", "relu", "linear"])?])
}

impl Recurrence {
    pub fn of(call: Call<'_>) -> Result<Self> {
        let is_lstm = call.op == Op::Lstm;
        let unimplemented = match is_lstm {
            true => call.attribute("clip").map(|_| "clip"),
            false if call.flag("reset_after") => Some("reset_after"),
            false => call.optional("input_bias").map(|_| "input_bias"),
        };
        if let Some(name) = unimplemented {
            return Err(Error::unsupported(
                format!("`{name}` is not implemented"),
                "export the layer without it",
            ));
        }
        let x = call.ty("x");
        let (&[steps, batch, width], true) = (x.shape.as_slice(), x.dtype.is_float()) else {
            return Err(mistake(format!("`x` is {x}, but must hold floats and have 3 axes")));
        };
        let sweep = |[weight_ih, weight_hh, bias, peephole]: [&'static str; 4], backwards| Sweep {
            weight_ih,
            weight_hh,
            bias: call.optional(bias).map(|_| bias),
            peephole: (is_lstm && call.optional(peephole).is_some()).then_some(peephole),
            backwards,
        };
        let directions = &["forward", "reverse", "bidirectional"][..2 + usize::from(is_lstm)];
        let direction = call.choice("direction", directions)?;
        let mut sweeps = vec![sweep(["weight_ih", "weight_hh", "bias", "peephole"], direction == 1)];
        if direction == 2 {
            sweeps.push(sweep(["weight_ih_back", "weight_hh_back", "bias_back", "peephole_back"], true));
        }

        let hidden = call.ty("weight_hh").width();
        let gates = hidden * if is_lstm { 4 } else { 3 };
        let expect = |name: &str, shape: &[usize]| match call.optional(name) {
            Some(value) if call.graph.shape(value) == shape => call.expect_alike("x", value),
            _ => Err(mistake(format!("`{name}` must be given with the shape {shape:?}"))),
        };
        for state in &["initial_h", "initial_c"][..1 + usize::from(is_lstm)] {
            expect(state, &[batch, sweeps.len() * hidden])?;
        }
        for sweep in &sweeps {
            expect(sweep.weight_ih, &[gates, width])?;
            expect(sweep.weight_hh, &[gates, hidden])?;
            sweep.bias.map_or(Ok(()), |bias| expect(bias, &[gates]))?;
            sweep.peephole.map_or(Ok(()), |peephole| expect(peephole, &[3 * hidden]))?;
        }
        let activations = [
            activation(call, "recurrent_activation")?,
            activation(call, if is_lstm { "cell_activation" } else { "activation" })?,
            activation(call, "activation")?,
        ];
        Ok(Self { steps, batch, hidden, gates, sweeps, is_lstm, activations })
    }

    /// One unit's next `[h, c]`. The functions give, for each gate, the input's term with the bias, the
    /// state's term, and the peephole weight.
    #[inline]
    pub fn advance(
        &self,
        [h, c]: [f64; 2],
        input: impl Fn(usize) -> f64,
        state: impl Fn(usize) -> f64,
        peephole: impl Fn(usize) -> f64,
    ) -> [f64; 2] {
        let ([gate, candidate, output], sum) = (self.activations, |gate| input(gate) + state(gate));
        if !self.is_lstm {
            let (reset, update) = (gate(sum(0)), gate(sum(2)));
            return [(1.0 - update) * candidate(input(1) + reset * state(1)) + update * h, c];
        }
        let c = gate(sum(1) + peephole(1) * c) * c + gate(sum(0) + peephole(0) * c) * candidate(sum(3));
        [gate(sum(2) + peephole(2) * c) * output(c), c]
    }
}

fn multiply(weight: &[f64], vector: &[f64]) -> Vec<f64> {
    weight.chunks(vector.len()).map(|row| row.iter().zip(vector).map(|(a, b)| a * b).sum()).collect()
}

pub const RECURRENT: Semantics = Semantics::Several {
    infer: |call| {
        let (net, x) = (Recurrence::of(call)?, call.ty("x"));
        let (steps, width) =
            (if call.flag("output_sequence") { net.steps } else { 1 }, net.sweeps.len() * net.hidden);
        let mut types = vec![x.with_shape(&[steps, net.batch, width])];
        types.resize(2 + usize::from(net.is_lstm), x.with_shape(&[net.batch, width]));
        Ok(types)
    },
    reference: |call, inputs| {
        let net = Recurrence::of(call)?;
        let named = |name: &str| &inputs[Parts::position(call, name)].data;
        let (x, hidden, width) = (&inputs[0], net.hidden, net.sweeps.len() * net.hidden);
        // A GRU has no cell, and ignores this stand-in.
        let (mut h, mut c) = (inputs[1].clone(), inputs[1 + usize::from(net.is_lstm)].clone());
        let mut sequence = Array::from_fn(&[net.steps, net.batch, width], |_| 0.0);
        for (side, sweep) in net.sweeps.iter().enumerate() {
            let (bias, peephole) = (sweep.bias.map(named), sweep.peephole.map(named));
            for turn in 0..net.steps * net.batch {
                let (step, row) = (turn / net.batch, turn % net.batch);
                let step = if sweep.backwards { net.steps - 1 - step } else { step };
                let (first, depth) = (row * width + side * hidden, x.shape[2]);
                let input =
                    multiply(named(sweep.weight_ih), &x.data[(step * net.batch + row) * depth..][..depth]);
                let state = multiply(named(sweep.weight_hh), &h.data[first..][..hidden]);
                for (unit, at) in (first..first + hidden).enumerate() {
                    let of = |values: Option<&Vec<f64>>, gate: usize| {
                        values.map_or(0.0, |all| all[gate * hidden + unit])
                    };
                    [h.data[at], c.data[at]] = net.advance(
                        [h.data[at], c.data[at]],
                        |gate| of(Some(&input), gate) + of(bias, gate),
                        |gate| of(Some(&state), gate),
                        |gate| of(peephole, gate),
                    );
                    sequence.data[step * net.batch * width + at] = h.data[at];
                }
            }
        }
        if !call.flag("output_sequence") {
            sequence = Array { shape: [1, net.batch, width].as_slice().into(), data: h.data.clone() };
        }
        Ok([sequence, h].into_iter().chain(net.is_lstm.then_some(c)).collect())
    },
};
