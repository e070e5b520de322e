//! What the passes know of each value, carried from one graph to the next.

use anekit_ir::{Node, Rewriter, Value};

use crate::RangeKey;

/// What a value of a lowered program says about one of the canonical graph.
#[derive(Clone, Debug)]
pub enum Probe {
    /// It holds that value times 2 to this power.
    Scaled(RangeKey, i32),
    /// It is not 0 if the op that makes that value was outside its domain.
    Alarm(RangeKey),
}

#[derive(Clone, Default)]
struct Mark {
    is_in_fp32: bool,
    probe: Option<Probe>,
}

/// By [`Value::index`].
#[derive(Default)]
pub struct Marks(Vec<Mark>);

impl Marks {
    fn of(&mut self, value: Value) -> &mut Mark {
        self.0.resize(self.0.len().max(value.index() + 1), Mark::default());
        &mut self.0[value.index()]
    }

    /// Whether the host makes it, or is given it, with all of fp32's precision.
    pub fn is_in_fp32(&self, value: Value) -> bool {
        self.0.get(value.index()).is_some_and(|mark| mark.is_in_fp32)
    }

    pub fn probe(&self, value: Value) -> Option<&Probe> {
        self.0.get(value.index())?.probe.as_ref()
    }

    pub fn set_in_fp32(&mut self, value: Value) {
        self.of(value).is_in_fp32 = true;
    }

    pub fn set_probe(&mut self, value: Value, probe: Probe) {
        self.of(value).probe = Some(probe);
    }

    pub fn set_alarm(&mut self, alarm: Value, old: &Self, result: Value) {
        if let Some(Probe::Scaled(key, _)) = old.probe(result) {
            self.set_probe(alarm, Probe::Alarm(key.clone()));
        }
    }

    pub fn carry_inputs(&mut self, old: &Self, rewriter: &mut Rewriter<'_>) {
        for port in rewriter.old.inputs() {
            *self.of(rewriter.get(port.value)) = old.0.get(port.value.index()).cloned().unwrap_or_default();
        }
    }

    /// After `node` has been rewritten: all that was made for it runs where it would have.
    pub fn carry(&mut self, old: &Self, rewriter: &mut Rewriter<'_>, node: &Node) {
        self.0.resize(
            rewriter.new.value_count(),
            Mark { is_in_fp32: old.is_in_fp32(node.result()), probe: None },
        );
        for &result in &node.results {
            if let Some(probe) = old.probe(result) {
                self.set_probe(rewriter.get(result), probe.clone());
            }
        }
    }
}
