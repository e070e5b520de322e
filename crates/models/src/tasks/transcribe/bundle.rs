//! Whisper's encoder as whisper.cpp loads it (ggml-org/whisper.cpp, src/aneforge): a compiled folder, with a list
//! of its ports and with the table of positions, which whisper.cpp passes as an input.

use std::path::Path;

use anekit_base::{Result, files};
use anekit_compiler::{Chip, Choices, Module};
use anekit_driver::source_model::MAIN;
use anekit_driver::{Calibration, Quantizer, Verification};
use anekit_ir::{Builder, DType, Graph, Tensor, Value};
use anekit_media::WINDOW_FRAMES;
use anekit_runtime::cache::Key;
use anekit_runtime::device::Devices;
use anekit_runtime::folder::{CompiledFolder, publish};
use anekit_runtime::{Session, Settings};
use anekit_text::Tokenizer;

use super::{sample_tokens, sample_windows};
use crate::nn::{Attention, Net, Parts, Reach, Stack, Start, Weights, Whole, floats};
use crate::run::tables::Tables;
use crate::{DecoderConfig, Pretrained};

/// In the order of ports.txt.
const PORTS: [&str; 3] = ["mel", "positions", "encoded"];
const POSITIONS: &str = "model.encoder.embed_positions.weight";

struct WithPositions<'a> {
    weights: &'a Pretrained,
    positions: Value,
}

impl Weights for WithPositions<'_> {
    fn tensor(&mut self, b: &mut Builder, name: &str, shape: &[usize], start: Start) -> Result<Value> {
        if name == POSITIONS {
            Ok(self.positions)
        } else {
            Weights::tensor(&mut self.weights, b, name, shape, start)
        }
    }
}

/// A decoder's attention, to its own tokens and to each layer's keys and values of the sound.
struct Listening {
    tokens: Whole,
    sound: std::vec::IntoIter<[Value; 2]>,
}

impl Attention for Listening {
    fn rotate(&mut self, b: &mut Builder, x: Value, reach: Reach) -> Result<Value> {
        self.tokens.rotate(b, x, reach)
    }

    fn parts(&mut self, b: &mut Builder, name: &str, new: [Value; 2], reach: Reach) -> Result<Parts> {
        self.tokens.parts(b, name, new, reach)
    }

    fn source(&mut self, b: &mut Builder, _: usize) -> Result<[Value; 3]> {
        let [keys, values] = self.sound.next().expect("each layer asks once");
        let frames = b.shape(keys)[2];
        Ok([keys, values, b.add_constant(Tensor::from_f32(&[1, 1, 1, frames], &vec![0.0; frames]))])
    }
}

pub struct Bundle<'a> {
    pub config: &'a DecoderConfig,
    pub encoder: &'a Stack,
    pub mels: usize,
    pub weights: &'a Pretrained,
}

impl Bundle<'_> {
    fn module(&self) -> Result<Module> {
        let (mut b, encoder, weights) = (Builder::new(), self.encoder, self.weights);
        let mel = b.input(PORTS[0], floats([1, 1, self.mels, WINDOW_FRAMES]))?;
        let mut supply = WithPositions {
            weights,
            positions: b.input(PORTS[1], self.positions()?.cast(DType::Fp32).ty().clone())?,
        };
        let encoded = encoder.whole(&mut Net::new(&mut b, &mut supply).with(&mut Whole::open()), mel)?;
        b.output(PORTS[2], encoded)?;
        weights.refuse_unread(encoder)?;
        Module::new([(MAIN.into(), b.finish())], Vec::new())
    }

    fn positions(&self) -> Result<Tensor> {
        Ok(self
            .weights
            .tensor(POSITIONS, &[self.encoder.context, self.encoder.sizes.width])?
            .cast(DType::Fp16))
    }

    /// From the encoder's output to the logits after each of `tokens`.
    fn decoder(&self, tokens: &[u32]) -> Result<Graph> {
        let (mut b, mut weights, stack) = (Builder::new(), self.weights, &self.config.stack);
        let width = stack.sizes.width;
        let stored = stack
            .tables
            .iter()
            .map(|table| Ok((table.tensor.clone(), weights.tensor(&table.tensor, &table.shape)?)));
        let (tables, mut rows) = (
            Tables::new(&stack.tables, &stored.collect::<Result<_>>()?, width)?,
            vec![0.0; tokens.len() * width],
        );
        for (position, row) in rows.chunks_mut(width).enumerate() {
            tables.read([tokens[position] as usize, position, 0], row)?;
        }
        let encoded = b.input(PORTS[2], floats([1, 1, self.encoder.context, width]))?;
        let x = b.add_constant(Tensor::from_f32(&[1, 1, tokens.len(), width], &rows));
        let mut net = Net::new(&mut b, &mut weights);
        let sound = (0..stack.sizes.layers)
            .map(|at| stack.layers.source_heads(&mut net, &stack.layer_name(at), encoded));
        let sound = sound.collect::<Result<Vec<_>>>()?.into_iter();
        let last = stack.whole(
            &mut net.with(&mut Listening { tokens: Whole::causal(&stack.positions, 1, tokens.len()), sound }),
            x,
        )?;
        let name =
            if self.config.ties_embeddings { &stack.tables[0].tensor } else { &self.config.head_tensor() };
        let head = Weights::tensor(&mut weights, &mut b, name, &stack.tables[0].shape, Start::Random)?;
        b.linear(last, head, None).and_then(|logits| b.output("logits", logits))?;
        Ok(b.finish())
    }

    /// Runs the samples through the encoder and then through the decoder in fp32. It is their logits that are judged:
    /// in any 16-bit arithmetic a few of the encoder's own rows are far off, and the decoder hardly notices.
    fn samples(
        &self,
        tokenizer: &Tokenizer,
        settings: &Settings,
    ) -> Result<impl Fn(&Session) -> Result<Vec<Tensor>> + use<>> {
        let (stack, positions, mels, mut samples) =
            (&self.config.stack, self.positions()?.cast(DType::Fp32), self.mels, Vec::new());
        for (window, tokens) in sample_windows(mels)?.into_iter().zip(sample_tokens(
            tokenizer,
            stack.vocabulary(),
            stack.context,
        )?) {
            let session = Session::of_graphs(
                Devices::only(settings.processor()?),
                [(MAIN.into(), self.decoder(&tokens)?)],
            );
            samples.push((Tensor::from_f32(&[1, 1, mels, WINDOW_FRAMES], &window), session));
        }
        Ok(move |session: &Session| {
            let encoder = session.load(MAIN, &[])?;
            encoder.port(PORTS[1])?.write(&positions)?;
            let logits = |(mel, decoder): &(Tensor, Session)| {
                encoder.port(PORTS[0])?.write(mel).and_then(|()| encoder.run())?;
                let decoder = decoder.load(MAIN, &[])?;
                decoder
                    .port(PORTS[2])?
                    .write(&encoder.port(PORTS[2])?.read()?)
                    .and_then(|()| decoder.run())?;
                decoder.port("logits")?.read()
            };
            samples.iter().map(logits).collect()
        })
    }

    /// `key` and `name` are the checkpoint's, for the cache of quantized weights.
    pub fn write(
        &self,
        tokenizer: &Tokenizer,
        (mut key, name): (Key, String),
        chip: Chip,
        out: &Path,
        settings: &Settings,
    ) -> Result<CompiledFolder> {
        let (original, run_samples, positions) =
            (self.module()?, &self.samples(tokenizer, settings)?, self.positions()?);
        let quantized = settings.quantization.map(|form| {
            form.advise(chip, settings);
            key.add("only the encoder");
            let run_samples =
                &|calibration: &Calibration| run_samples(&calibration.session(&original)).map(drop);
            Quantizer { module: &original, form, run_samples, probe: None, settings }.run_cached(key, &name)
        });
        let quantized = quantized.transpose()?;
        let verification = Verification {
            module: quantized.as_ref().unwrap_or(&original),
            original: quantized.as_ref().map(|_| &original),
            run_samples,
            chip,
            choices: Choices::default(),
            settings,
        };
        let counts = [self.mels * WINDOW_FRAMES, positions.ty().count(), positions.ty().count()];
        let ports =
            String::from_iter(PORTS.iter().zip(counts).map(|(name, count)| format!("{name} {count}\n")));
        publish(out, &[], |root| {
            verification.write(root, |artifacts| artifacts)?;
            files::write_durably(&root.join("pos.f16"), positions.bytes())?;
            files::write_durably(&root.join("ports.txt"), ports.as_bytes())
        })
    }
}
