//! Builds the graphs of a decoder's stages and heads.

use anekit_base::Result;
use anekit_ir::{Builder, DType, Graph, Tensor, Type, Value};

use super::port;
use super::spec::{Phase, Spec};
use crate::net::{Net, Positions};
use crate::pretrained::Pretrained;
use crate::rotary;

/// The ports whose buffers go from one function to another, so that they must share a scale.
pub fn links() -> Vec<Vec<String>> {
    let groups = [
        vec![port::HIDDEN, port::NEXT_HIDDEN],
        vec![port::CACHED[0], port::NEW[0]],
        vec![port::CACHED[1], port::NEW[1]],
        vec![port::LOGITS],
    ];
    groups.iter().map(|names| names.iter().map(|&name| name.into()).collect()).collect()
}

/// What a layer sees of the stage that it is in: positions and the cache.
struct Stage {
    cos: Value,
    sin: Value,
    cached: [Value; 2],
    /// For each segment of the cache, then for the new rows.
    masks: Vec<Value>,
    new: [Vec<Value>; 2],
}

impl Positions for Stage {
    fn sequences(&self) -> usize {
        1
    }

    fn rotate(&mut self, b: &mut Builder, x: Value) -> Result<Value> {
        rotary::rotate(b, x, self.cos, self.sin)
    }

    /// The next layer's, over its cached rows and the new ones.
    fn attend(&mut self, b: &mut Builder, name: &str, heads: [Value; 3], scale: f32) -> Result<Value> {
        let [queries, keys, values] = heads;
        let mut parts = [Vec::new(), Vec::new()];
        for (kind, new) in [keys, values].into_iter().enumerate() {
            let (cache, heads) = (self.cached[kind], b.shape(new)[1]);
            let (segments, size) = (b.shape(cache)[0], [1, heads, b.shape(cache)[2], b.shape(cache)[3]]);
            b.label(format!("{name}.cached_{}", port::CACHED[kind]));
            for segment in 0..segments {
                parts[kind].push(b.slice_by_size(
                    cache,
                    &[segment, self.new[kind].len() * heads, 0, 0],
                    &size,
                )?);
            }
            parts[kind].push(new);
            self.new[kind].push(new);
        }
        b.label(name).attention(queries, &parts[0], &parts[1], &self.masks, scale)
    }
}

pub fn functions(model: &Pretrained, spec: &Spec) -> Result<Vec<(String, Graph)>> {
    let mut functions = Vec::new();
    for phase in Phase::BOTH {
        for &bucket in &spec.buckets {
            for index in 0..spec.stages.len() {
                functions.push((
                    phase.stage_function(bucket, index),
                    stage(model, spec, spec.tokens(phase), bucket, index)?,
                ));
            }
        }
        let mut b = Builder::new();
        let hidden = b.input(port::HIDDEN, floats([1, 1, spec.tokens(phase), spec.width]))?;
        let mut net = Net { b: &mut b, weights: &mut &*model };
        let normed = model.config.final_norm(&mut net, hidden)?;
        let logits = net.linear("lm_head", normed, spec.vocabulary, false)?;
        b.output(port::LOGITS, logits)?;
        functions.push((phase.head_function(), b.finish()));
    }
    Ok(functions)
}

fn floats(shape: [usize; 4]) -> Type {
    Type::new(DType::Fp32, &shape)
}

fn stage(model: &Pretrained, spec: &Spec, tokens: usize, bucket: usize, index: usize) -> Result<Graph> {
    let mut b = Builder::new();
    let cache_shape @ [segments, _, rows, head_width] = spec.cache_shape(bucket, index);
    let mut x = b.input(port::HIDDEN, floats([1, 1, tokens, spec.width]))?;
    let table = floats([1, 1, tokens, head_width]);
    let (cos, sin) = (b.input(port::COS, table.clone())?, b.input(port::SIN, table)?);
    let cached =
        [b.input(port::CACHED[0], floats(cache_shape))?, b.input(port::CACHED[1], floats(cache_shape))?];

    let filled = b.label(port::MASK).input(port::MASK, floats([segments, 1, 1, rows]))?;
    let mut masks: Vec<Value> =
        (0..segments).map(|segment| b.narrowed(filled, 0, segment, 1)).collect::<Result<_>>()?;
    let causal =
        (0..tokens * tokens).map(|at| if at % tokens <= at / tokens { 0.0 } else { f64::NEG_INFINITY });
    masks.push(b.add_constant(Tensor::from_values(floats([1, 1, tokens, tokens]), causal)));

    let mut stage = Stage { cos, sin, cached, masks, new: Default::default() };
    let first: usize = spec.stages[..index].iter().sum();
    for layer in first..first + spec.stages[index] {
        x = model.config.layer(&mut Net { b: &mut b, weights: &mut &*model }, &mut stage, layer, x)?;
    }
    b.output(port::NEXT_HIDDEN, x)?;
    for (name, rows) in port::NEW.into_iter().zip(&stage.new) {
        let rows = b.label(name).joined(rows, 1)?;
        b.output(name, rows)?;
    }
    Ok(b.finish())
}
