//! Feeds tokens through a decoder's functions. One context bucket is loaded at a time.

use std::time::{Duration, Instant};

use anekit_base::{Error, Result};
use anekit_ir::Tensor;
use anekit_runtime::device::Buffer;
use anekit_runtime::{Call, Port, Session};

use super::kv_cache::{KvCache, shaped};
use super::port;
use super::spec::{Phase, Spec};
use crate::rotary;

/// Up to this many tokens go one at a time, not as a padded chunk.
const SHORT_TAIL: usize = 4;

/// Running totals; the difference of two gives the cost of what lay between.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// Time spent loading programs and moving to a larger bucket.
    pub loading: Duration,
    pub dispatches: u64,
    /// Bytes that the host read or wrote in device buffers, apart from logits and loading.
    pub host_bytes: u64,
}

/// All stages in one width, for the current bucket.
struct Pass {
    stages: Vec<Call>,
    hidden: Port,
    cos: Port,
    sin: Port,
    new_rows: Vec<[Buffer; 2]>,
}

struct Head {
    call: Call,
    logits: Port,
}

pub struct Decoder {
    session: Session,
    spec: Spec,
    embedding: Tensor,
    len: usize,
    cache: Option<KvCache>,
    /// The first tokens of the sequence that ran as whole chunks of a prompt, and the bucket they ran in.
    reusable: (Vec<u32>, usize),
    /// The next three are by [`Phase`], and loaded when first needed.
    passes: [Option<Pass>; 2],
    heads: [Option<Head>; 2],
    /// What the last stage writes and the head reads.
    last_hidden: [Port; 2],
    /// Working rows: for an embedding, for a rotary table and for logits.
    rows: [Vec<f32>; 3],
    loading: Duration,
    uncounted_bytes: u64,
}

impl Decoder {
    /// `embedding` has a row of `spec.width` for each of `spec.vocabulary` tokens.
    pub fn new(session: Session, spec: Spec, embedding: Tensor) -> Result<Self> {
        let fits_buckets =
            |&bucket: &usize| bucket > 0 && bucket.is_multiple_of(spec.cache_shape(bucket, 0)[2]);
        let has_all_stages = |&bucket: &usize| {
            let exists = |phase: Phase, stage| session.function(&phase.stage_function(bucket, stage)).is_ok();
            let count = |phase| (0..).take_while(|&stage| exists(phase, stage)).count();
            Phase::BOTH.map(count) == [spec.stages.len(); 2]
        };
        if spec.stages.is_empty()
            || !spec.buckets.iter().all(fits_buckets)
            || spec.buckets.last() < Some(&spec.context)
            || !spec.buckets.iter().all(has_all_stages)
        {
            return Err(Error::invalid(
                "the decoder section of plan.json is malformed",
                "compile the model again",
            ));
        }
        let hidden = |phase: Phase| {
            shaped(
                session.port(&phase.head_function(), port::HIDDEN)?,
                [1, 1, spec.tokens(phase), spec.width],
            )
        };
        let last_hidden = [hidden(Phase::Prefill)?, hidden(Phase::Decode)?];
        let rows = [spec.width, spec.head_width(), spec.vocabulary].map(|len| vec![0.0; len]);
        let (passes, heads, loading) = Default::default();
        Ok(Self {
            session,
            spec,
            embedding,
            len: 0,
            cache: None,
            reusable: Default::default(),
            passes,
            heads,
            last_hidden,
            rows,
            loading,
            uncounted_bytes: 0,
        })
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn device(&self) -> String {
        self.session.device().name()
    }

    pub fn costs(&self) -> Costs {
        let host_bytes = self.session.host_bytes() - self.uncounted_bytes;
        Costs { loading: self.loading, dispatches: self.session.dispatches(), host_bytes }
    }

    /// Starts a new sequence.
    pub fn reset(&mut self) -> Result<()> {
        self.truncate(0)
    }

    /// The number of tokens in the sequence.
    pub fn position(&self) -> usize {
        self.len
    }

    /// Keeps only the first `len` tokens.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        self.reusable.0.truncate(len - len % self.spec.prefill_width);
        let end = std::mem::replace(&mut self.len, len);
        self.cache.iter().try_for_each(|cache| cache.forget(len..end))
    }

    /// Keeps the start of the sequence that `prompt` shares, and gives its length. Rounding depends on a
    /// program's width and bucket and on where a chunk begins, so only rows that a new decoder would
    /// compute in just the same way are kept.
    pub fn rewind_for(&mut self, prompt: &[u32]) -> Result<usize> {
        let bucket = self.bucket_for(prompt.len())?;
        let is_same_bucket = std::mem::replace(&mut self.reusable.1, bucket) == bucket;
        // The last token always runs, for its logits.
        let pairs = prompt[..prompt.len() - 1].iter().zip(&self.reusable.0);
        let shared = pairs.take_while(|(new, old)| is_same_bucket && new == old).count();
        self.truncate(shared - shared % self.spec.prefill_width)?;
        Ok(self.len)
    }

    /// As [`Self::feed`], for what [`Self::rewind_for`] left of a prompt. Gives nothing if cancelled.
    pub fn feed_prompt(&mut self, tokens: &[u32], is_cancelled: &dyn Fn() -> bool) -> Result<Option<&[f32]>> {
        self.make_room(tokens.len())?;
        let width = self.spec.prefill_width;
        let (leading, last) = tokens.split_at((tokens.len() - 1) / width * width);
        for chunk in leading.chunks(width) {
            self.run(Phase::Prefill, chunk)?;
            self.reusable.0.extend(chunk);
            if is_cancelled() {
                return Ok(None);
            }
        }
        self.feed(last)?;
        if last.len() == width {
            self.reusable.0.extend(last);
        }
        Ok(Some(&self.rows[2]))
    }

    /// Appends at least one token, and gives the logits that follow the last.
    pub fn feed(&mut self, mut tokens: &[u32]) -> Result<&[f32]> {
        self.make_room(tokens.len())?;
        while !tokens.is_empty() {
            let phase = if tokens.len() > SHORT_TAIL { Phase::Prefill } else { Phase::Decode };
            let chunk =
                tokens.split_off(..tokens.len().min(self.spec.tokens(phase))).expect("the range fits");
            self.run(phase, chunk)?;
            if phase == Phase::Prefill && tokens.is_empty() {
                let [wide, single] = &self.last_hidden;
                single.buffer.copy_rows(&wide.buffer, [(chunk.len() - 1, 0)]);
            }
        }
        self.run_head(Phase::Decode, 1, &mut |_| ())?;
        Ok(&self.rows[2])
    }

    /// Appends tokens, and shows the logits that follow each.
    pub fn feed_scoring(&mut self, tokens: &[u32], visit: &mut dyn FnMut(&[f32])) -> Result<()> {
        self.make_room(tokens.len())?;
        for chunk in tokens.chunks(self.spec.prefill_width) {
            self.run(Phase::Prefill, chunk)?;
            self.run_head(Phase::Prefill, chunk.len(), visit)?;
        }
        Ok(())
    }

    /// Runs `load`, and books its time and traffic as loading.
    fn loading<T>(&mut self, load: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let (start, bytes) = (Instant::now(), self.session.host_bytes());
        let loaded = load(self)?;
        self.loading += start.elapsed();
        self.uncounted_bytes += self.session.host_bytes() - bytes;
        Ok(loaded)
    }

    fn bucket_for(&self, len: usize) -> Result<usize> {
        let bucket = self.spec.buckets.iter().copied().find(|&bucket| bucket >= len);
        bucket.ok_or_else(|| Error::internal("more tokens were fed than the context holds"))
    }

    /// Moves to the smallest bucket with room for `count` more tokens.
    fn make_room(&mut self, count: usize) -> Result<()> {
        let bucket = self.bucket_for(self.len + count)?;
        if self.cache.as_ref().is_none_or(|cache| cache.bucket != bucket) {
            self.passes = Default::default();
            self.cache = Some(self.loading(|this| {
                let cache = KvCache::new(&this.session, &this.spec, bucket)?;
                this.cache.iter().try_for_each(|old| cache.inherit(old, this.len))?;
                Ok(cache)
            })?);
        }
        Ok(())
    }

    fn load_pass(&self, phase: Phase) -> Result<Pass> {
        let (cache, tokens) = (self.cache.as_ref().expect("room is made first"), self.spec.tokens(phase));
        let fresh = |stage: usize, name: &str, shape| {
            shaped(self.session.port(&phase.stage_function(cache.bucket, stage), name)?, shape)
        };
        let (hidden_shape, table_shape) =
            ([1, 1, tokens, self.spec.width], [1, 1, tokens, self.spec.head_width()]);
        let (hidden, cos, sin) = (
            fresh(0, port::HIDDEN, hidden_shape)?,
            fresh(0, port::COS, table_shape)?,
            fresh(0, port::SIN, table_shape)?,
        );
        let (mut stages, mut new_rows, mut incoming) = (Vec::new(), Vec::new(), hidden.buffer.clone());
        for (stage, [keys, values]) in cache.stages.iter().enumerate() {
            let outgoing = match stage + 1 == cache.stages.len() {
                true => self.last_hidden[phase as usize].buffer.clone(),
                false => fresh(stage, port::NEXT_HIDDEN, hidden_shape)?.buffer,
            };
            let rows = |name, cached: &Port| match fresh(
                stage,
                name,
                [1, cached.spec.shape[1], tokens, self.spec.head_width()],
            )? {
                new if new.spec.stored == cached.spec.stored => Ok(new.buffer),
                _ => Err(Error::invalid(
                    "plan.json stores new and cached rows differently",
                    "compile the model again",
                )),
            };
            let new = [rows(port::NEW[0], keys)?, rows(port::NEW[1], values)?];
            let buffers = [
                (port::HIDDEN, &incoming),
                (port::COS, &cos.buffer),
                (port::SIN, &sin.buffer),
                (port::MASK, &cache.mask.buffer),
                (port::CACHED[0], &keys.buffer),
                (port::CACHED[1], &values.buffer),
                (port::NEXT_HIDDEN, &outgoing),
                (port::NEW[0], &new[0]),
                (port::NEW[1], &new[1]),
            ];
            stages.push(self.session.load(&phase.stage_function(cache.bucket, stage), &buffers)?);
            new_rows.push(new);
            incoming = outgoing;
        }
        Ok(Pass { stages, hidden, cos, sin, new_rows })
    }

    /// Runs the stages on up to one pass's width of tokens. The last is repeated as padding, which
    /// causal attention keeps from the others.
    fn run(&mut self, phase: Phase, tokens: &[u32]) -> Result<()> {
        if self.passes[phase as usize].is_none() {
            self.passes[phase as usize] = Some(self.loading(|this| this.load_pass(phase))?);
        }
        let pass = self.passes[phase as usize].as_ref().expect("it was just loaded");
        let [embedded, table, _] = &mut self.rows;
        for row in 0..self.spec.tokens(phase) {
            let token = tokens[row.min(tokens.len() - 1)] as usize;
            self.embedding.read_f32(token * self.spec.width, embedded);
            if !all_finite(embedded) {
                return Err(not_finite(&format!("the embedding of token {token} is not finite")));
            }
            pass.hidden.write_row(row, 0, embedded)?;
            for (port, function) in [(&pass.cos, f32::cos as fn(f32) -> f32), (&pass.sin, f32::sin)] {
                rotary::fill_row(&self.spec.rotary_frequencies, self.len + row, function, table);
                port.write_row(row, 0, table)?;
            }
        }
        pass.stages.iter().try_for_each(Call::run)?;
        let positions = self.len..self.len + tokens.len();
        self.cache.iter().try_for_each(|cache| cache.append(&pass.new_rows, positions.clone()))?;
        self.len = positions.end;
        Ok(())
    }

    fn load_head(&self, phase: Phase) -> Result<Head> {
        let name = phase.head_function();
        let logits = shaped(
            self.session.port(&name, port::LOGITS)?,
            [1, 1, self.spec.tokens(phase), self.spec.vocabulary],
        )?;
        let buffers =
            [(port::HIDDEN, &self.last_hidden[phase as usize].buffer), (port::LOGITS, &logits.buffer)];
        Ok(Head { call: self.session.load(&name, &buffers)?, logits })
    }

    fn run_head(&mut self, phase: Phase, rows: usize, visit: &mut dyn FnMut(&[f32])) -> Result<()> {
        if self.heads[phase as usize].is_none() {
            self.heads[phase as usize] = Some(self.loading(|this| this.load_head(phase))?);
        }
        let (head, bytes) =
            (self.heads[phase as usize].as_ref().expect("it was just loaded"), self.session.host_bytes());
        head.call.run()?;
        for row in 0..rows {
            head.logits.read_row(row, &mut self.rows[2]);
            if !all_finite(&self.rows[2]) {
                return Err(not_finite("the model's logits are not finite"));
            }
            // A norm whose squares overflow fp32 gives zeros, as does one of a row of zeros.
            if self.rows[2].iter().all(|&logit| logit == 0.0) {
                self.last_hidden[phase as usize].read_row(row, &mut self.rows[0]);
                if !self.rows[0].iter().map(|value| value * value).sum::<f32>().is_finite() {
                    return Err(not_finite("the model's activations are too large for fp32"));
                }
            }
            visit(&self.rows[2]);
        }
        self.uncounted_bytes += self.session.host_bytes() - bytes;
        Ok(())
    }
}

/// Without an early exit, so that it is vectorised.
fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}

fn not_finite(cause: &str) -> Error {
    let remedy = "the checkpoint probably holds NaN, infinite or huge weights; fetch or save it again";
    Error::new(anekit_base::ErrorKind::Overflow, cause, remedy)
}
