//! An encoder's programs and samples.

use std::path::Path;

use anekit_base::{Error, Result};
use anekit_compiler::{Module, RangeKey, Ranges};
use anekit_ir::{Graph, Op, Tensor};
use anekit_text::Framed;

use super::Recipe;
use crate::run::encoder::{self, HEAD_FUNCTION, Runner, standalone};
use crate::tasks::{Purpose, SAMPLE_TEXT, Samples, Standalone, TYPICAL_TEXT, Task, spread};
use crate::{Description, Pretrained};

impl Task for Recipe<'_> {
    fn description(&self) -> Description {
        Description::Encoder(self.spec.clone())
    }

    fn functions(&self, weights: &Pretrained) -> Result<Vec<(String, Graph)>> {
        encoder::functions(&self.config.stack, &self.head, &self.spec, weights)
    }

    /// A reranker's last product. In fp16 its scores would tie.
    fn kept_in_fp32(&self, module: &Module) -> Option<RangeKey> {
        let head = module
            .functions
            .iter()
            .find(|(name, _)| name == HEAD_FUNCTION && self.spec.is_reranker)?
            .1
            .graph();
        Ranges::keys(head)
            .swap_remove(head.nodes().iter().rfind(|node| node.op == Op::Matmul)?.result().index())
    }

    fn standalone(&self, folder: &Path, weights: &Pretrained, length: Option<usize>) -> Result<Standalone> {
        let (most, length) = (self.spec.max_tokens, length.unwrap_or(self.spec.max_tokens.min(128)));
        if length > most {
            return Err(Error::invalid(
                format!("the model takes {most} tokens, not {length}"),
                "give a smaller shape",
            ));
        }
        let graph = standalone::graph(&self.config.stack, &self.head, &self.spec, length, weights)?;
        let texts =
            self.texts(folder, Purpose::Verifying(&[]))?.into_iter().filter(|text| !text.ids.is_empty());
        let samples = texts.map(|text| standalone::inputs(&graph, &text.ids, length)).collect();
        Ok((graph, samples))
    }

    fn samples(&self, folder: &Path, purpose: Purpose<'_>) -> Result<Samples<'_>> {
        let (spec, samples) = (&self.spec, self.texts(folder, purpose)?);
        Ok(Box::new(move |parts| {
            let values = Runner::new(parts)?.run(&samples, 0)?.concat();
            // A logit is judged among the others, since one may happen to be near zero.
            let width = if spec.labels.is_some() { values.len() } else { spec.dim };
            Ok(vec![Tensor::from_f32(&[values.len() / width, width], &values)])
        }))
    }
}

impl Recipe<'_> {
    /// The empty text, short and long ones, tokens from all over the vocabulary, and each line of the user's.
    fn texts(&self, folder: &Path, purpose: Purpose<'_>) -> Result<Vec<Framed>> {
        let (spec, framer, vocabulary) =
            (&self.spec, self.spec.framer(folder)?, self.config.stack.vocabulary());
        let query = SAMPLE_TEXT.lines().next().filter(|_| spec.is_reranker);
        let frame = |text: &str| framer.frame(query.unwrap_or(text), query.map(|_| text));
        let ids = Vec::from_iter(spread(32, 13, vocabulary).take(spec.max_tokens));
        let mut samples = vec![Framed { types: vec![0; ids.len()], ids, ..Framed::default() }];
        let (built_in, texts): (Vec<&str>, _) = match purpose {
            Purpose::Verifying(texts) => {
                (["", ".", SAMPLE_TEXT].into_iter().chain(SAMPLE_TEXT.lines().take(2)).collect(), texts)
            }
            Purpose::Quantizing | Purpose::Probing => (TYPICAL_TEXT.split("-----\n").collect(), &[][..]),
        };
        // A tokenizer that cannot take the built-in text is no reason to fail.
        samples.extend(
            built_in
                .into_iter()
                .flat_map(frame)
                .filter(|text| text.ids.iter().all(|&id| (id as usize) < vocabulary)),
        );
        for line in texts.iter().flat_map(|text| text.lines()) {
            samples.push(frame(line)?);
        }
        Ok(samples)
    }
}
