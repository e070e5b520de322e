//! Trains an encoder of texts or images. The device gives a row for each input, and the host finishes the loss.

pub mod examples;
mod losses;

use std::collections::BTreeMap;
use std::path::Path;

use anekit_base::{Error, Event, Result};
use anekit_ir::{Builder, DType, Tensor, Type};
use anekit_media::Image;
use anekit_models::nn::Whole;
use anekit_models::{Reading, Trainee, Update, merged};
use anekit_runtime::Settings;
use anekit_text::Framed;

use self::examples::{Example, Input};
pub use self::losses::Tally;
use crate::engine::{Network, Outcome, Parameters, diverged, port};
use crate::peers::Peers;
use crate::stack::{self, Embedding, Inputs, Named, Setup, Supply, floats, present};

pub struct EncoderTrainer {
    pub network: Network,
    trainee: Trainee,
    embedding: Embedding,
    /// Its sequences are a batch's texts or images.
    setup: Setup,
    /// The tokens of an image.
    patches: usize,
}

/// The input with a row for each text, which holds the weights of its tokens in one kind of pooling.
fn pooling_port(index: usize) -> String {
    format!("pooling{index}")
}

impl EncoderTrainer {
    pub fn new(trainee: Trainee, setup: Setup, settings: &Settings) -> Result<Self> {
        let (devices, stack, weights) = (settings.open_devices(None)?, &trainee.stack, &trainee.weights);
        settings.reporter.send(Event::Working(&format!("preparing to train on {}", devices.engine.name())));
        let mut supply =
            Supply::new(Parameters::new(devices.host.clone()), Some(weights), &setup, trainee.spread);
        let (embedding, bias) = (Embedding::new(stack, &mut supply)?, weights.bias_table(stack)?);
        let mut input = match &trainee.reading {
            Reading::Images(it) => Type::new(DType::Fp32, &[setup.sequences, 3, it.size()[0], it.size()[1]]),
            Reading::Texts { .. } => floats(setup.sequences * setup.length, stack.sizes.width),
        };
        let attention = |b: &mut Builder| match trainee.reading {
            Reading::Images(_) => Ok(Whole::open().of_sequences(setup.sequences)),
            Reading::Texts { .. } => stack::masked(b, stack, &setup, &bias),
        };
        let mut blocks: Vec<Named> = Vec::new();
        for index in 0..stack.sizes.layers {
            blocks.push(stack::layer(stack, &mut supply, (index, input), attention)?);
            let graph = &blocks[index].1.graph;
            input = graph.ty(graph.outputs()[0].value).clone();
        }
        supply.refuse_unknown_targets()?;
        let patches = input.shape[2] / setup.sequences;
        blocks.push(head(&trainee, &mut supply, input, setup.sequences)?);
        weights.refuse_unread(stack)?;
        let parameters = supply.into_parameters();
        let network = Network::new(blocks, parameters, setup.optimizer, devices, settings)?;
        Ok(Self { network, trainee, embedding, setup, patches })
    }

    /// One update from this rank's batches. The loss is the mean over the examples of all ranks.
    pub fn step(&mut self, batches: &[Vec<&Example>], rate: f32, peers: &dyn Peers) -> Result<Outcome> {
        let weight = ((batches.iter().map(Vec::len).sum::<usize>() * peers.count()) as f32).recip();
        let (mut loss, mut tokens) = (0.0, 0);
        for batch in batches {
            tokens += self.load(batch)?;
            self.network.forward()?;
            let (tally, mut seeds) = self.loss(batch)?;
            loss += tally.loss;
            let peak = weight * seeds.iter().fold(0.0, |peak, seed| seed.abs().max(peak));
            let write = |network: &Network, scale: f32| {
                seeds.iter_mut().for_each(|seed| *seed *= weight * scale);
                let port = present(network.top_port(port::SEED));
                port.write(&Tensor::from_f32(&port.spec.shape, &seeds))
            };
            if let Some(scale) = self.network.backward(peak, write)? {
                self.embedding.scatter(&mut self.network, scale);
            }
        }
        let mut totals = [(loss * f64::from(weight)) as f32, tokens as f32];
        peers.sum(&mut totals)?;
        Ok(Outcome {
            loss: totals[0].into(),
            targets: totals[1] as usize,
            ..self.network.update(rate, peers)?
        })
    }

    /// The batch may be short.
    pub fn evaluate(&mut self, batch: &[&Example]) -> Result<Tally> {
        self.load(batch)?;
        self.network.predict()?;
        Ok(self.loss(batch)?.0)
    }

    /// With the gradient of the summed loss.
    fn loss(&self, batch: &[&Example]) -> Result<(Tally, Vec<f32>)> {
        let result = present(self.network.top_port(port::OUTPUT)).read()?;
        let (width, rows) = (result.ty().width(), result.to_f32());
        let loss = if self.trainee.labels.is_empty() { losses::ranking } else { losses::classifying };
        let (tally, gradient) = loss(&rows, width, batch);
        if tally.loss.is_finite() { Ok((tally, gradient)) } else { Err(diverged("the loss")) }
    }

    /// Gives the number of tokens. A short batch is filled up with its own inputs.
    fn load(&mut self, batch: &[&Example]) -> Result<usize> {
        let inputs = batch.iter().flat_map(|example| &example.inputs).cycle().take(self.setup.sequences);
        let mut texts = Vec::new();
        for (index, input) in inputs.enumerate() {
            match (input, &self.trainee.reading) {
                (Input::Text(text), _) => texts.push(text),
                (Input::Image(path), Reading::Images(preprocessor)) => {
                    let (pixels, [height, width]) =
                        (preprocessor.apply(&Image::open(path)?)?, preprocessor.size());
                    let port = present(self.network.bottom_port(port::INPUT));
                    (3 * height * index..)
                        .zip(pixels.chunks(width))
                        .try_for_each(|(row, values)| port.write_row(row, 0, values))?;
                }
                (Input::Image(_), _) => return Err(Error::internal("a text model was given an image")),
            }
        }
        self.load_texts(&texts)?;
        Ok(texts.iter().map(|text| text.ids.len()).sum::<usize>()
            + (self.setup.sequences - texts.len()) * self.patches)
    }

    fn load_texts(&mut self, texts: &[&Framed]) -> Result<()> {
        let Reading::Texts { pooling, padding_id, prompt: (_, skipped), .. } = &self.trainee.reading else {
            return Ok(());
        };
        let (length, mut tokens, mut seen) = (self.setup.length, Vec::new(), Vec::new());
        for text in texts {
            // Padding repeats the text, and sees only itself.
            tokens.extend(text.table_rows(*padding_id).cycle().take(length));
            seen.extend(
                (0..length).map(|at| if at < text.ids.len() { 0..text.ids.len() } else { at..at + 1 }),
            );
        }
        self.embedding.look_up(&mut self.network, tokens.into_iter())?;
        stack::write_masks(&self.network, &seen, self.trainee.stack.positions.window)?;
        for (index, mode) in pooling.iter().enumerate() {
            for (row, text) in texts.iter().enumerate() {
                let (count, mut weights) = (text.ids.len(), vec![0.0; texts.len() * length]);
                let identity = Vec::from_iter((0..count * count).map(|at| f32::from(at % (count + 1) == 0)));
                mode.apply(&identity, *skipped, &mut weights[row * length..][..count]);
                present(self.network.top_port(&pooling_port(index))).write_row(row, 0, &weights)?;
            }
        }
        Ok(())
    }

    /// LoRA's matrices are merged in, so that the result loads wherever the source does.
    pub fn export(&mut self, out: &Path) -> Result<()> {
        let trained = self.network.parameters.weights().into_iter();
        let mut tensors = BTreeMap::from_iter(
            trained.map(|array| (array.name, Tensor::from_f32(&array.shape, array.values))),
        );
        for (name, frozen) in self.network.parameters.frozen() {
            let module = name.trim_end_matches(".weight");
            let [a, b] = ["A", "B"].map(|part| tensors.remove(&format!("{module}.lora_{part}.weight")));
            let mut tensor = frozen.clone();
            if let (Some(a), Some(b), Some(lora)) = (a, b, &self.setup.lora) {
                let left = b.to_f32().iter().map(|factor| factor * lora.alpha / lora.rank as f32).collect();
                tensor = merged(&[Update { weight: tensor, left, right: a.to_f32() }])?.remove(0);
            }
            tensors.insert(name.into(), tensor);
        }
        self.trainee.write(tensors, out)
    }
}

/// From the last layer's rows to one for each of `count` inputs.
fn head<'a>(trainee: &'a Trainee, supply: &mut Supply<'a>, input: Type, count: usize) -> Result<Named> {
    let (mut b, mut inputs, tokens) = (Builder::new(), Inputs::new(supply), input.shape[2]);
    let mut x = b.input(port::INPUT, input)?;
    if let Reading::Images(_) = trainee.reading {
        x = b.reshaped(x, &[count, 1, tokens / count, trainee.stack.sizes.width])?;
    }
    let last = trainee.stack.layers.last(&mut inputs.net(&mut b), x)?;
    let pooled = match &trainee.reading {
        Reading::Images(_) => b.reshaped(last, &[1, 1, count, b.ty(last).width()])?,
        Reading::Texts { pooling, .. } => {
            let pooled = |index| {
                let weights = b.input(&pooling_port(index), floats(count, tokens))?;
                b.label("pooling").matmul(weights, last, false, false)
            };
            let parts = (0..pooling.len()).map(pooled).collect::<Result<Vec<_>>>()?;
            b.joined(&parts, 3)?
        }
    };
    // A head is trained whole, and a classifier's starts anew where the checkpoint has none that fits.
    inputs.supply.lora = None;
    inputs.supply.is_new = Box::new(|name, shape| {
        let is_last = trainee
            .head
            .last()
            .is_some_and(|last| name.rsplit_once('.').is_some_and(|own| own.0 == last.name));
        trainee.has_new_labels && (is_last || !trainee.weights.has(name, shape))
    });
    let y = inputs.net(&mut b).head(&trainee.head, pooled)?;
    Ok(("the head".into(), stack::ending_in(b, y, inputs.trained_ports())?, inputs.uses))
}
