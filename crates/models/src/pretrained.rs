//! A config with its checkpoint.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use anekit_base::{Error, Result};
use anekit_ir::{Builder, Constant, DType, Tensor, Type, Value};

use crate::adapter::Adapter;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::embedding::Embedding;
use crate::net::{Start, Weights};

/// How many places in the zeros a tensor may start at.
const STARTS: usize = 1 << 24;

pub struct Pretrained {
    pub config: Config,
    pub weights: Checkpoint,
    /// Stands in for every tensor, if there is no checkpoint.
    zeros: Option<Tensor>,
}

impl Pretrained {
    pub fn open(folder: &Path) -> Result<Self> {
        let (config, mut weights) = (Config::read(&folder.join("config.json"))?, Checkpoint::open(folder)?);
        weights.replace_prefixes(config.family.prefixes);
        // Running without these would give fluent nonsense.
        let first = |name: &str| format!("{}.{name}", config.layer_name(0));
        let left_out = [
            (true, format!("{}.", config.layer_name(config.layers)), "the number of layers"),
            (!config.attention_bias, first("self_attn.q_proj.bias"), "attention_bias"),
            (!config.output_bias, first("self_attn.o_proj.bias"), "attention_bias"),
            (!config.feed_forward_bias, first("mlp.gate_proj.bias"), "mlp_bias"),
            (!config.has_head_norms, first("self_attn.q_norm."), "model_type"),
            (config.family.stream_norms.is_empty(), first("post_feedforward_layernorm."), "model_type"),
        ];
        let held = |start: &str| weights.names().filter(|name| name.starts_with(start)).min();
        let unused = left_out.iter().filter(|(is_unused, ..)| *is_unused);
        match unused.filter_map(|(_, start, setting)| Some((held(start)?, setting))).next() {
            Some((name, setting)) => Err(Error::invalid(
                format!("{}: the weights hold {name}, which {setting} leaves out", folder.display()),
                "check that config.json belongs to these weights",
            )),
            None => {
                let mut model = Self { config, weights, zeros: None };
                Adapter::beside(folder)?.map_or(Ok(()), |adapter| adapter.merge_into(&mut model))?;
                Ok(model)
            }
        }
    }

    /// A model that can be planned but not run. Its weights are pages that nothing writes to.
    pub(crate) fn of_zeros(config: Config) -> Result<Self> {
        let Config { vocabulary, context, width, feed_forward_width, heads, head_width, .. } = config;
        let positions = config.family.positions.map_or(0, |_| context);
        let rows = vocabulary.max(positions).max(feed_forward_width).max(3 * heads * head_width);
        let count = rows.checked_mul(width).filter(|&count| count <= 1 << 32).ok_or_else(|| {
            Error::unsupported(format!("a matrix of {rows} by {width} is too large"), "use a smaller model")
        })?;
        let ty = Type::new(DType::Fp16, &[count + STARTS]);
        let zeros = Tensor::new(ty.clone(), vec![0; ty.byte_len()].into())?;
        Ok(Self { config, weights: Checkpoint::default(), zeros: Some(zeros) })
    }

    pub(crate) fn adapted(folder: &Path, adapter: Option<&Adapter>) -> Result<Self> {
        let mut model = Self::open(folder)?;
        adapter.map_or(Ok(()), |adapter| adapter.merge_into(&mut model))?;
        Ok(model)
    }

    pub(crate) fn embedding(&self) -> Result<Embedding> {
        let Config { family, vocabulary, context, width, .. } = self.config;
        Ok(Embedding {
            tokens: self.tensor(family.embedding, &[vocabulary, width])?,
            positions: family.positions.map(|name| self.tensor(name, &[context, width])).transpose()?,
        })
    }

    /// A [`Config::stream_scale`] at which no input can make these weights' residual stream overflow fp16.
    pub fn safe_stream_scale(&self) -> Result<f32> {
        /// Leaves the weights room to grow as they are trained.
        const LONGEST_ROW: f32 = 16384.0;
        let (config, norms) = (&self.config, self.config.family.stream_norms);
        if norms.is_empty() {
            return Ok(1.0);
        }
        let peak = |tensor: Tensor| {
            let mut peak = 0f32;
            Constant::from(tensor)
                .for_each_run(4096, |run| peak = run.iter().fold(peak, |peak, value| peak.max(value.abs())));
            peak
        };
        // Each term of the stream is at most its peak gain times the root of the width long.
        let mut gains = config.embedding_factor * peak(self.embedding()?.tokens);
        for (layer, norm) in (0..config.layers).flat_map(|layer| norms.iter().map(move |norm| (layer, norm)))
        {
            let name = format!("{}.{norm}.weight", config.layer_name(layer));
            gains += 1.0 + peak(self.tensor(&name, &[config.width])?);
        }
        Ok((LONGEST_ROW / gains / (config.width as f32).sqrt()).log2().floor().clamp(-12.0, 0.0).exp2())
    }

    /// With tied embeddings a checkpoint holds just one of the two matrices, which serves for both.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        if let Some(zeros) = &self.zeros {
            // The compiler tells weights apart by their addresses.
            let mut hasher = DefaultHasher::new();
            name.hash(&mut hasher);
            return zeros
                .narrowed(0, hasher.finish() as usize % STARTS, shape.iter().product())
                .reshaped(shape);
        }
        let twins = [self.config.embedding_name(), self.config.head_name()];
        let borrows = self.config.ties_embeddings && twins.contains(&name) && !self.weights.has(name);
        let twin = twins.into_iter().find(|twin| borrows && self.weights.has(twin));
        self.weights.tensor(twin.unwrap_or(name), shape)
    }
}

/// fp32 constants that stay in the checkpoint's own type in memory.
impl Weights for &Pretrained {
    fn tensor(&mut self, b: &mut Builder, name: &str, shape: &[usize], _: Start) -> Result<Value> {
        let tensor = Pretrained::tensor(self, name, shape)?;
        Ok(b.add_constant(Constant::from(tensor).with_dtype(DType::Fp32)))
    }
}
