//! Compares a program's first result with the simulator's.
//!
//! It is there to catch scrambled, stale or missing data, which is off by about as much as it is large.
//! So it leaves wide room for the ops that the simulator only approximates.

use anekit_base::Result;
use anekit_cpu::{Executable, Mode};
use anekit_ir::{Op, Semantics};

use super::program::EngineProgram;
use crate::device::{Buffer, PortInfo, Program};
use crate::overflow::is_alarming;

/// The share of a block's length by which it may be off.
const RELATIVE_ROOM: f32 = 0.3;
/// Blocks are whole rows, so that a few huge rows cannot hide the others, and at least this long.
const BLOCK: usize = 64;
/// The chip's activation tables err by up to this much, however small the result (ane-guide, chapter 3).
const TABLE_ERROR: f32 = 0.006;
const TRIGONOMETRY_ERROR: f32 = 0.12;
/// Four steps of the accumulator.
const SUM_ERROR: f32 = 1.0 / 16384.0;

pub enum Agreement {
    Shown,
    /// The expected values were too small to tell right from wrong, so the next result is compared too.
    Vacuous,
}

pub struct Expectation<'a> {
    ports: &'a [PortInfo],
    values: Vec<Vec<f32>>,
    peak: Option<&'a str>,
    /// The error that is allowed in any element.
    floor: f32,
}

impl<'a> Expectation<'a> {
    /// `inputs` are in the order of the program's ports.
    pub fn new(program: &'a EngineProgram, inputs: &[Buffer]) -> Result<Self> {
        let (graph, ports) = (&program.graph, program.outputs());
        let executable = Executable::new(graph, Mode::of(Some(program.context.chip)))?;
        let named = |name: &str| {
            program
                .inputs()
                .iter()
                .position(|port| port.name == name)
                .map(|position| inputs[position].clone())
        };
        let inputs: Vec<Buffer> = graph.inputs().iter().filter_map(|port| named(&port.name)).collect();
        let mut values = Vec::new();
        program.context.host.run(&executable, &inputs, &mut |_, _| (), |machine| {
            values.extend(ports.iter().map(|port| executable.result(machine, port.position).to_vec()));
            Ok(())
        })?;
        let error_of = |op: Op| match (op, op.schema().semantics) {
            (Op::Sin | Op::Cos | Op::Atan, _) => TRIGONOMETRY_ERROR,
            (Op::Abs | Op::Relu | Op::Clip | Op::Square, _) => SUM_ERROR,
            (Op::Pow, _) | (_, Semantics::Unary(_)) => TABLE_ERROR,
            _ => SUM_ERROR,
        };
        let floor = graph.nodes().iter().map(|node| error_of(node.op)).fold(SUM_ERROR, f32::max);
        Ok(Self { ports, values, peak: program.peak.as_deref(), floor })
    }

    /// Says where the engine's outputs differ, if they do.
    pub fn compare(&self, outputs: &[Buffer]) -> Result<Agreement, String> {
        let found: Vec<Vec<f32>> = outputs.iter().map(|buffer| buffer.for_device().to_f32()).collect();
        // What follows an overflow is garbage on both sides. The peak reports it, and that must work.
        if let Some(peak) = self.ports.iter().position(|port| self.peak == Some(&port.name))
            && is_alarming(self.values[peak][0])
            && is_alarming(found[peak][0])
        {
            return Ok(Agreement::Vacuous);
        }
        let mut agreement = Agreement::Vacuous;
        for ((port, expected), found) in self.ports.iter().zip(&self.values).zip(&found) {
            let block = BLOCK.next_multiple_of(port.layout.width);
            for (index, (found, expected)) in found.chunks(block).zip(expected.chunks(block)).enumerate() {
                let limited = |value: &f32| value.clamp(-65504.0, 65504.0);
                let error = length(
                    found.iter().zip(expected).map(|(found, expected)| limited(found) - limited(expected)),
                );
                let (size, floor) =
                    (length(expected.iter().map(limited)), self.floor * (found.len() as f32).sqrt());
                if error.is_nan() || error > RELATIVE_ROOM * size + floor {
                    let (name, row) = (&port.name, index * block / port.layout.width);
                    return Err(format!(
                        "row {row} of its output `{name}` differs from the simulator's by {error:.3e}, at a size of {size:.3e}"
                    ));
                }
                if size > 4.0 * floor && (self.peak != Some(&port.name) || self.ports.len() == 1) {
                    agreement = Agreement::Shown;
                }
            }
        }
        Ok(agreement)
    }
}

fn length(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| value * value).sum::<f32>().sqrt()
}
