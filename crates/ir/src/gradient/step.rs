//! What a rule sees of the op that it differentiates.

use anekit_base::Result;

use super::terms::Terms;
use crate::{Builder, Call, Value};

pub struct Step<'a> {
    pub call: Call<'a>,
    /// The result whose gradient has arrived, and its position among the op's results.
    pub result: Value,
    pub position: usize,
    pub terms: &'a mut Terms,
}

impl<'a> Step<'a> {
    pub fn result_shape(&self) -> &'a [usize] {
        self.call.graph.shape(self.result)
    }

    pub fn wants(&self, name: &str) -> bool {
        self.call.optional(name).is_some_and(|operand| self.terms.wants(operand))
    }

    /// Gives an operand the gradient that `make` builds, if it needs one.
    pub fn give(&mut self, name: &str, make: impl FnOnce() -> Result<Value>) -> Result<()> {
        if self.wants(name) {
            self.terms.add(self.call.value(name), None, make()?);
        }
        Ok(())
    }

    /// As [`Step::give`], for an operand that the op broadcasts: `make` builds a gradient for the result's shape.
    pub fn give_summed(
        &mut self,
        b: &mut Builder,
        name: &str,
        make: impl FnOnce(&mut Builder) -> Result<Value>,
    ) -> Result<()> {
        let (call, shape) = (self.call, self.result_shape());
        self.give(name, || make(b).and_then(|gradient| b.summed_to(gradient, shape, call.shape(name))))
    }

    /// As [`Step::give`], for an operand that the op views in the shape `view` and then broadcasts.
    pub fn give_viewed(
        &mut self,
        b: &mut Builder,
        name: &str,
        view: &[usize],
        make: impl FnOnce(&mut Builder) -> Result<Value>,
    ) -> Result<()> {
        let (call, shape) = (self.call, self.result_shape());
        self.give(name, || {
            let sums = make(b).and_then(|gradient| b.summed_to(gradient, shape, view))?;
            b.reshaped(sums, call.shape(name))
        })
    }
}
