//! The one place where passes rewire a graph: they build a new one beside the old.

use anekit_base::Result;

use crate::{Builder, Graph, Node, Operand, Value};

/// Remembers which new value stands for each old one.
pub struct Rewriter<'g> {
    pub old: &'g Graph,
    pub new: Builder,
    replacements: Vec<Option<Value>>,
    /// The old values that have one.
    replaced: Vec<Value>,
}

impl<'g> Rewriter<'g> {
    /// Starts with no inputs: the pass declares them.
    pub fn bare(old: &'g Graph) -> Self {
        Self { old, new: Builder::new(), replacements: vec![None; old.value_count()], replaced: Vec::new() }
    }

    /// Starts with the old graph's inputs.
    pub fn with_inputs(old: &'g Graph) -> Result<Self> {
        let mut rewriter = Self::bare(old);
        for port in old.inputs() {
            let input = rewriter.new.input(&port.name, old.ty(port.value).clone())?;
            rewriter.set(port.value, input);
        }
        Ok(rewriter)
    }

    pub fn set(&mut self, old: Value, new: Value) {
        self.replacements[old.index()] = Some(new);
        self.replaced.push(old);
    }

    pub fn has(&self, old: Value) -> bool {
        self.replacements[old.index()].is_some()
    }

    /// What stands for `old`. A constant is carried over on first use; anything else must be set.
    pub fn get(&mut self, old: Value) -> Value {
        *self.replacements[old.index()].get_or_insert_with(|| {
            self.replaced.push(old);
            self.new.add_constant(self.old.constant(old).expect("a value is read before it is made").clone())
        })
    }

    pub fn get_all(&mut self, old: &[Value]) -> Vec<Value> {
        old.iter().map(|&value| self.get(value)).collect()
    }

    /// Carries a node over unchanged.
    pub fn copy(&mut self, node: &Node) -> Result<()> {
        let inputs: Vec<Value> = node.inputs().map(|input| self.get(input)).collect();
        self.copy_reading(node, &inputs)
    }

    /// Carries a node over with other inputs, given in the order of [`Node::inputs`].
    pub fn copy_reading(&mut self, node: &Node, inputs: &[Value]) -> Result<()> {
        let results = self.new.label(node.label.clone()).apply(node.op, node.operands_reading(inputs))?;
        node.results.iter().zip(results).for_each(|(&old, new)| self.set(old, new));
        Ok(())
    }

    /// Gives the new graph as it is, and is then bare again. For cutting a graph into many: unlike a new
    /// rewriter, this takes no time for the values of the other pieces.
    pub fn take_piece(&mut self) -> Graph {
        self.replaced.drain(..).for_each(|old| self.replacements[old.index()] = None);
        std::mem::take(&mut self.new).finish()
    }

    /// Gives the new graph the old one's outputs, and drops what they do not need.
    pub fn finish(self) -> Result<Graph> {
        self.finish_keeping(&[])
    }

    /// [`Rewriter::finish`], but these new values stay even if no output needs them.
    pub fn finish_keeping(mut self, values: &[Value]) -> Result<Graph> {
        for port in self.old.outputs() {
            let value = self.get(port.value);
            self.new.output(&port.name, value)?;
        }
        Ok(self.new.finish().pruned_keeping(values))
    }
}

impl Node {
    /// This node's operands with other inputs, given in the order of [`Node::inputs`].
    pub fn operands_reading(&self, inputs: &[Value]) -> Vec<Operand> {
        let mut rest = inputs;
        let replace = |operand: &Operand| {
            let own = rest.split_off(..operand.values().len()).expect("too few inputs");
            match operand {
                Operand::Value(_) => Operand::Value(own[0]),
                Operand::Values(_) => Operand::Values(own.to_vec()),
                other => other.clone(),
            }
        };
        self.operands.iter().map(replace).collect()
    }
}

/// Offers each node to `replace`, which builds what stands for its results under the node's label,
/// or gives `None` to keep it.
pub fn rewrite<'g>(
    graph: &'g Graph,
    mut replace: impl FnMut(&mut Rewriter<'g>, &'g Node) -> Result<Option<Vec<Value>>>,
) -> Result<Graph> {
    let mut rewriter = Rewriter::with_inputs(graph)?;
    for node in graph.nodes() {
        rewriter.new.label(node.label.clone());
        match replace(&mut rewriter, node)? {
            Some(results) => node.results.iter().zip(results).for_each(|(&old, new)| rewriter.set(old, new)),
            None => rewriter.copy(node)?,
        }
    }
    rewriter.finish()
}
