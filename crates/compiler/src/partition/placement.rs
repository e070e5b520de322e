//! Decides where each op runs, with as few hand-overs as the order of the ops allows.

use anekit_base::Result;
use anekit_ir::{DType, Graph, Node, Op};

use crate::marks::Marks;
use crate::scaling::{FP16_MAX, WeightStatistics};
use crate::{Chip, Effect, MOST_WEIGHT_BYTES, Placement, attested_routes, findings, form_of, passes};

/// The ops of one step, in the graph's order.
pub struct Stage<'g> {
    pub placement: Placement,
    pub nodes: Vec<&'g Node>,
}

/// For each node, whether the engine runs it.
pub fn on_engine(
    graph: &Graph,
    marks: &Marks,
    chip: Chip,
    weights: &mut WeightStatistics,
) -> Result<Vec<bool>> {
    let suits = |node: &Node| !marks.is_in_fp32(node.result()) && suits_engine(graph, node, weights);
    let mut on_engine: Vec<bool> = graph.nodes().iter().map(suits).collect();
    // The rules are written for programs as the chip gets them. Retyping a lowered graph keeps its nodes.
    let narrow = passes::retype(graph, DType::Fp16)?;
    assert_eq!(narrow.nodes().len(), on_engine.len());
    for finding in findings(&narrow, chip).filter(|finding| finding.rule.effect != Effect::NarrowRange) {
        on_engine[finding.node] = false;
    }
    Ok(on_engine)
}

pub fn stages(graph: &Graph, on_engine: Vec<bool>) -> Vec<Stage<'_>> {
    // Even turns are the host's and odd ones the engine's. Each op takes the first that it can.
    let (mut turn_of, mut turns) = (vec![0; graph.value_count()], Vec::<Vec<&Node>>::new());
    for (node, on_engine) in graph.nodes().iter().zip(on_engine) {
        let ready = node.inputs().map(|input| turn_of[input.index()]).max().unwrap_or(0);
        let turn = ready + usize::from((ready % 2 == 1) != on_engine);
        node.results.iter().for_each(|result| turn_of[result.index()] = turn);
        turns.resize_with(turns.len().max(turn + 1), Vec::new);
        turns[turn].push(node);
    }

    let mut stages: Vec<Stage<'_>> = Vec::new();
    for (turn, nodes) in turns.into_iter().enumerate() {
        let placement = if turn % 2 == 1 { Placement::Engine } else { Placement::Host };
        let mut weight_bytes = 0;
        for (position, node) in nodes.into_iter().enumerate() {
            let own: usize = node
                .inputs()
                .filter_map(|input| graph.constant(input))
                .map(|weight| 2 * weight.ty().count())
                .sum();
            weight_bytes += own;
            match stages.last_mut() {
                Some(stage)
                    if position > 0
                        && (placement == Placement::Host || weight_bytes <= MOST_WEIGHT_BYTES) =>
                {
                    stage.nodes.push(node);
                }
                _ => {
                    stages.push(Stage { placement, nodes: vec![node] });
                    weight_bytes = own;
                }
            }
        }
    }
    stages
}

fn suits_engine(graph: &Graph, node: &Node, weights: &mut WeightStatistics) -> bool {
    let wants_planes = matches!(
        node.op,
        Op::AvgPool | Op::MaxPool | Op::ConvTranspose | Op::UpsampleNearestNeighbor | Op::UpsampleBilinear
    );
    attested_routes(&form_of(node)).is_some()
        && (!wants_planes || graph.ty(node.result()).rank() == 4)
        && node.inputs().chain(node.results.iter().copied()).all(|value| graph.ty(value).dtype.is_float())
        && node.inputs().any(|input| graph.constant(input).is_none())
        && node
            .inputs()
            .filter_map(|input| graph.constant(input))
            .all(|weight| weights.size(weight).peak <= FP16_MAX)
}
