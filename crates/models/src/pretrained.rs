//! A config with its checkpoint.

use std::path::Path;

use anekit_base::{Error, Result};
use anekit_ir::{Builder, Constant, DType, Tensor, Value};

use crate::adapter::Adapter;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::net::{Start, Weights};

pub struct Pretrained {
    pub config: Config,
    pub weights: Checkpoint,
}

impl Pretrained {
    pub fn open(folder: &Path) -> Result<Self> {
        let (config, weights) = (Config::read(&folder.join("config.json"))?, Checkpoint::open(folder)?);
        // Running without these would give fluent nonsense.
        let left_out = [
            (true, format!("model.layers.{}.input_layernorm.weight", config.layers), "num_hidden_layers"),
            (!config.attention_bias, "model.layers.0.self_attn.q_proj.bias".into(), "attention_bias"),
            (!config.feed_forward_bias, "model.layers.0.mlp.gate_proj.bias".into(), "mlp_bias"),
        ];
        match left_out.iter().find(|(is_unused, name, _)| *is_unused && weights.has(name)) {
            Some((_, name, setting)) => Err(Error::invalid(
                format!("{}: the weights hold {name}, which {setting} leaves out", folder.display()),
                "check that config.json belongs to these weights",
            )),
            None => Ok(Self { config, weights }),
        }
    }

    pub(crate) fn adapted(folder: &Path, adapter: Option<&Adapter>) -> Result<Self> {
        let mut model = Self::open(folder)?;
        adapter.map_or(Ok(()), |adapter| adapter.merge_into(&mut model))?;
        Ok(model)
    }

    pub fn embedding(&self) -> Result<Tensor> {
        self.tensor(self.config.embedding_name(), &[self.config.vocabulary, self.config.width])
    }

    /// With tied embeddings a checkpoint holds just one of the two matrices, which serves for both.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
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
