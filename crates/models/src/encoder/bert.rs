//! The BERT architecture, which RoBERTa and XLM-RoBERTa share, and the head that follows pooling.

use anekit_base::{Error, Result};
use anekit_ir::{Builder, Constant, DType, Graph, Tensor, Type, Value};

use super::config::Config;
use super::files::Files;
use super::port;
use super::recipe::Recipe;
use super::spec::{HEAD_FUNCTION, HEAD_ROWS, layers_function};
use crate::checkpoint::Checkpoint;
use crate::net::{Net, Start, Weights};

/// The tables that the host looks a token up in.
pub const TABLES: [&str; 3] = ["word_embeddings", "position_embeddings", "token_type_embeddings"];

impl Config {
    /// `x` is the sum of each token's rows in the tables.
    fn encode(&self, net: &mut Net<'_>, x: Value, mask: Value) -> Result<Value> {
        let mut x = self.norm(net, "embeddings", x)?;
        for layer in 0..self.layers {
            let name = format!("encoder.layer.{layer}");
            let attended = self.attention(net, &format!("{name}.attention.self"), x, mask)?;
            x = self.add_and_norm(net, &format!("{name}.attention.output"), attended, x)?;
            let inner =
                net.linear(&format!("{name}.intermediate.dense"), x, self.feed_forward_width, true)?;
            let inner = net.activate(&format!("{name}.intermediate"), inner, self.activation)?;
            x = self.add_and_norm(net, &format!("{name}.output"), inner, x)?;
        }
        Ok(x)
    }

    fn attention(&self, net: &mut Net<'_>, name: &str, x: Value, mask: Value) -> Result<Value> {
        let mut project = |projection: &str| {
            let rows = net.linear(&format!("{name}.{projection}"), x, self.width, true)?;
            net.split_heads(rows, 1, self.heads)
        };
        let (queries, keys, values) = (project("query")?, project("key")?, project("value")?);
        let scale = ((self.width / self.heads) as f32).sqrt().recip();
        let mixed = net.b.label(name).attention(queries, &[keys], &[values], &[mask], scale)?;
        net.merge_heads(mixed)
    }

    fn add_and_norm(&self, net: &mut Net<'_>, name: &str, x: Value, residual: Value) -> Result<Value> {
        let projected = net.linear(&format!("{name}.dense"), x, self.width, true)?;
        let sum = net.b.label(format!("{name}.residual")).add(projected, residual)?;
        self.norm(net, name, sum)
    }

    fn norm(&self, net: &mut Net<'_>, parent: &str, x: Value) -> Result<Value> {
        net.layer_norm(&format!("{parent}.LayerNorm"), x, self.norm_epsilon)
    }
}

/// A checkpoint, by the names that a bare `BertModel` has today.
struct Stored(Checkpoint);

impl Stored {
    /// A model with a head puts its family before each name, and early ones call a norm's weights otherwise.
    fn spelling(&self, name: &str) -> Option<String> {
        let early =
            name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta");
        let spellings =
            ["", "bert.", "roberta."].map(|prefix| [name, &early].map(|name| format!("{prefix}{name}")));
        spellings.into_iter().flatten().find(|spelling| self.0.has(spelling))
    }

    fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.0.tensor(self.spelling(name).as_deref().unwrap_or(name), shape)
    }
}

impl Weights for &Stored {
    fn tensor(&mut self, b: &mut Builder, name: &str, shape: &[usize], _: Start) -> Result<Value> {
        Ok(b.add_constant(Constant::from(self.get(name, shape)?).with_dtype(DType::Fp32)))
    }
}

/// A Dense module's weights, which are named within its folder.
struct InFolder<'a>(&'a str, &'a Stored);

impl Weights for InFolder<'_> {
    fn tensor(&mut self, b: &mut Builder, name: &str, shape: &[usize], start: Start) -> Result<Value> {
        self.1.tensor(b, name.strip_prefix(self.0).unwrap_or(name), shape, start)
    }
}

/// A recipe with its weights.
pub struct Network {
    pub recipe: Recipe,
    weights: Stored,
    /// For each layer of the head that has a folder of its own.
    head_weights: Vec<Option<Stored>>,
}

impl Network {
    pub fn open(files: &Files, recipe: Recipe) -> Result<Self> {
        let open = |folder: &str| files.weights(folder).map(Stored);
        let head = recipe.head.iter().map(|dense| dense.folder.as_deref().map(open).transpose());
        let (head_weights, weights) = (head.collect::<Result<_>>()?, open(&recipe.folder)?);
        if let Some(name) =
            weights.spelling(&format!("encoder.layer.{}.output.dense.weight", recipe.config.layers))
        {
            return Err(Error::invalid(
                format!("the weights hold {name}, which num_hidden_layers leaves out"),
                "check that config.json belongs to these weights",
            ));
        }
        Ok(Self { recipe, weights, head_weights })
    }

    pub fn tables(&self) -> Result<Vec<Tensor>> {
        let spec = &self.recipe.spec;
        let table =
            |(name, rows)| self.weights.get(&format!("embeddings.{name}.weight"), &[rows, spec.width]);
        TABLES.into_iter().zip(spec.table_rows).map(table).collect()
    }

    pub fn functions(&self) -> Result<Vec<(String, Graph)>> {
        let buckets = self.recipe.spec.buckets.iter();
        let layers = buckets.map(|&bucket| Ok((layers_function(bucket), self.layers(bucket)?)));
        let head = self.recipe.spec.head_width.map(|_| Ok((HEAD_FUNCTION.into(), self.head()?)));
        layers.chain(head).collect()
    }

    fn layers(&self, tokens: usize) -> Result<Graph> {
        let (mut b, config) = (Builder::new(), &self.recipe.config);
        let embedded = b.input(port::EMBEDDED, matrix(tokens, config.width))?;
        let mask = b.label(port::MASK).input(port::MASK, matrix(tokens, tokens))?;
        let hidden = config.encode(&mut Net { b: &mut b, weights: &mut &self.weights }, embedded, mask)?;
        b.output(port::HIDDEN, hidden)?;
        Ok(b.finish())
    }

    fn head(&self) -> Result<Graph> {
        let mut b = Builder::new();
        let mut x = b.input(port::POOLED, matrix(HEAD_ROWS, self.recipe.spec.pooled_width()))?;
        for (dense, own) in self.recipe.head.iter().zip(&self.head_weights) {
            let prefix = dense.folder.as_ref().map(|folder| format!("{folder}.")).unwrap_or_default();
            let mut weights = InFolder(&prefix, own.as_ref().unwrap_or(&self.weights));
            let mut net = Net { b: &mut b, weights: &mut weights };
            let name = format!("{prefix}{}", dense.name);
            x = net.linear(&name, x, dense.outputs, dense.has_bias)?;
            x = net.activate(&name, x, dense.activation)?;
        }
        b.output(port::RESULT, x)?;
        Ok(b.finish())
    }
}

fn matrix(rows: usize, columns: usize) -> Type {
    Type::new(DType::Fp32, &[1, 1, rows, columns])
}
