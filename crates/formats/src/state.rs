//! A graph has no state of its own. A model's state is an input, and an output that is named after it
//! and holds what the next run reads. The names carry the pair through printing and compiling.

use anekit_ir::Graph;

/// The output that updates the state `input`.
pub fn update_of(input: &str) -> String {
    format!("{input}__next_state")
}

/// The inputs that are states.
pub fn names(graph: &Graph) -> Vec<String> {
    let is_updated = |name: &String| graph.outputs().iter().any(|port| port.name == update_of(name));
    graph.inputs().iter().map(|port| port.name.clone()).filter(is_updated).collect()
}
