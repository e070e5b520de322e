//! Feeds tokens through a decoder's functions. A sequence has one context bucket loaded at a time.

mod ahead;
mod batch;
mod lane;
mod shortcuts;

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anekit_base::{Error, Result};
use anekit_runtime::device::Buffer;
use anekit_runtime::{BoundPort, Call, Session};

pub use self::lane::Lane;
use super::adapter::{self, Terms};
use super::kv_cache::KvCache;
use super::places::Places;
use super::port;
use super::source::{Encoded, Input};
use super::spec::{Phase, Spec};
use crate::Description;
use crate::run::tables::Tables;
use crate::run::{check_finite, shaped};
use crate::stored::malformed;
use crate::tasks::Parts;

/// Up to this many tokens go one at a time, not as a padded chunk.
const SHORT_TAIL: usize = 4;

pub type Visit<'a> = &'a mut dyn FnMut(&[f32]) -> ControlFlow<()>;

/// Running totals; the difference of two gives the cost of what lay between.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// Time spent loading programs and moving to a larger bucket.
    pub loading: Duration,
    pub dispatches: u64,
    pub host_steps: u64,
    /// Bytes that the host read or wrote in device buffers, apart from logits and loading.
    pub host_bytes: u64,
}

/// All stages in one width, for the current bucket.
struct Pass {
    stages: Vec<Call>,
    hidden: BoundPort,
    places: Places,
    new_rows: Vec<[Buffer; 2]>,
}

struct Head {
    call: Call,
    logits: BoundPort,
    /// What every logit lacks, if they are centred.
    mean: Option<BoundPort>,
}

pub struct Decoder {
    session: Session,
    spec: Spec,
    tables: Tables,
    bias_table: Vec<f32>,
    /// The sequence that tokens are fed to.
    lane: Lane,
    batches: Vec<batch::Batch>,
    /// Each adapter's ports, by stage. The first changes nothing.
    adapters: Vec<Vec<Vec<BoundPort>>>,
    encoded: Option<Encoded>,
    /// The next two are by [`Phase`]. Heads are loaded when first needed.
    heads: [Option<Head>; 5],
    /// What the last stage writes and the head reads.
    last_hidden: [Option<BoundPort>; 5],
    /// Working rows: for an embedding and for logits.
    rows: [Vec<f32>; 2],
    /// Functions of later buckets, which are in Apple's cache now.
    compiled: HashSet<String>,
    loading: Duration,
    uncounted_bytes: u64,
}

impl Decoder {
    pub fn new(Parts { session, description, tensors }: Parts) -> Result<Self> {
        let Description::Decoder(spec) = description else { return Err(Error::internal("it is no decoder")) };
        let fits_buckets = |&bucket: &usize| {
            bucket > 0 && bucket.is_multiple_of(spec.cache_shape(Phase::Decode, bucket, 0)[2])
        };
        let has_all_stages = |&bucket: &usize| {
            let exists = |phase: Phase, stage| session.function(&phase.stage_function(bucket, stage)).is_ok();
            let count = |phase| (0..).take_while(|&stage| exists(phase, stage)).count();
            spec.phases(bucket).all(|phase| count(phase) == spec.stages.len())
        };
        if spec.stages.is_empty()
            || !spec.buckets.iter().all(fits_buckets)
            || spec.adapter.as_ref().is_some_and(|it| it.rank == 0)
            || spec.buckets.last() < Some(&spec.context)
            || !spec.buckets.iter().all(has_all_stages)
            || spec.tables.first().is_none_or(|tokens| tokens.shape[0] != spec.vocabulary)
            || spec
                .positions
                .bias
                .iter()
                .any(|bias| bias.rows.iter().max().is_none_or(|&row| row >= bias.shape[0]))
        {
            return Err(malformed("the decoder's sizes do not fit together"));
        }
        let source_tables =
            spec.source.as_ref().map(|source| Tables::new(&source.tables, &tensors, source.width));
        let hidden = |phase: Phase| {
            shaped(
                session.port(&phase.head_function(), port::HIDDEN)?,
                [1, 1, spec.tokens(phase), spec.width],
            )
        };
        let mut last_hidden = [const { None }; 5];
        for phase in spec.phases(spec.buckets[0]) {
            last_hidden[phase as usize] = Some(hidden(phase)?);
        }
        let rows = [spec.width, spec.vocabulary].map(|len| vec![0.0; len]);
        let (lane, batches, heads, compiled, loading) = Default::default();
        Ok(Self {
            tables: Tables::new(&spec.tables, &tensors, spec.width)?,
            bias_table: spec
                .positions
                .bias
                .as_ref()
                .map(|bias| tensors[&bias.tensor].to_f32())
                .unwrap_or_default(),
            encoded: source_tables.transpose()?.map(Encoded::new),
            adapters: vec![adapter::ports(&session, &spec, &|_, _| Terms::new())?],
            session,
            spec,
            lane,
            batches,
            heads,
            last_hidden,
            rows,
            compiled,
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
        Costs {
            loading: self.loading,
            dispatches: self.session.dispatches(),
            host_steps: self.session.host_steps(),
            host_bytes,
        }
    }

    /// Starts a new sequence.
    pub fn reset(&mut self) -> Result<()> {
        self.lane.ahead.room = 0;
        self.truncate(0)
    }

    /// Starts a new sequence that attends to `input`, if the model has an encoder.
    pub fn encode(&mut self, input: Input<'_>) -> Result<()> {
        self.reset()?;
        let (Some(spec), Some(encoded)) = (&self.spec.source, &mut self.encoded) else { return Ok(()) };
        let start = Instant::now();
        encoded.load(&self.session, spec, input)?;
        self.loading += start.elapsed();
        encoded.run(spec, input)?;
        // One that is too small is of another bucket than the next.
        self.lane
            .source_cache
            .iter()
            .filter(|cache| cache.mask.spec.shape[3] >= encoded.len)
            .try_for_each(|cache| encoded.file_in(cache))
    }

    /// The number of tokens in the sequence.
    #[cfg(test)]
    pub fn position(&self) -> usize {
        self.lane.position()
    }

    /// Keeps only the first `len` tokens.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        self.lane.reusable.0 = self.lane.reusable.0.min(len - len % self.spec.prefill_width);
        let end = self.lane.position();
        self.lane.tokens.truncate(len);
        self.lane.cache.iter().try_for_each(|cache| cache.forget(len..end))
    }

    /// Appends at least one token, and gives the logits that follow the last.
    pub fn feed(&mut self, mut tokens: &[u32]) -> Result<&[f32]> {
        self.make_room(tokens.len())?;
        // On the engine, padding costs far less than compiling more programs.
        let has_tail = !self.session.device().compiles_slowly()
            && self.spec.has(Phase::Tail, self.bucket_for(self.lane.position() + tokens.len())?);
        while !tokens.is_empty() {
            let phase = match tokens.len() {
                ..=SHORT_TAIL => Phase::Decode,
                len if has_tail && len <= 3 * self.spec.prefill_width / 4 => Phase::Tail,
                _ => Phase::Prefill,
            };
            let chunk =
                tokens.split_off(..tokens.len().min(self.spec.tokens(phase))).expect("the range fits");
            self.run(phase, chunk)?;
            if phase != Phase::Decode && tokens.is_empty() {
                let (wide, single) = (self.last_hidden(phase), self.last_hidden(Phase::Decode));
                single.buffer.copy_rows(&wide.buffer, [(chunk.len() - 1, 0)]);
            }
        }
        self.run_head(Phase::Decode, 0..1, &mut |_| ControlFlow::Continue(()))?;
        Ok(&self.rows[1])
    }

    /// Appends tokens, and shows the logits that follow each.
    pub fn feed_scoring(&mut self, tokens: &[u32], visit: &mut dyn FnMut(&[f32])) -> Result<()> {
        self.make_room(tokens.len())?;
        for chunk in tokens.chunks(self.spec.prefill_width) {
            self.run(Phase::Prefill, chunk)?;
            self.run_head(Phase::Prefill, 0..chunk.len(), &mut |logits| {
                visit(logits);
                ControlFlow::Continue(())
            })?;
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
        self.bucket_holding(len.max(self.lane.ahead.room))
    }

    fn bucket_holding(&self, len: usize) -> Result<usize> {
        let source = self.spec.source.as_ref().zip(self.encoded.as_ref());
        let holds_source =
            |bucket| source.is_none_or(|(spec, encoded)| spec.rows(&self.spec, bucket) >= encoded.len);
        let bucket = self.spec.buckets.iter().copied().find(|&bucket| bucket >= len && holds_source(bucket));
        bucket.ok_or_else(|| Error::internal("more tokens were fed than the context holds"))
    }

    /// Moves to the smallest bucket with room for `count` more tokens.
    fn make_room(&mut self, count: usize) -> Result<()> {
        let bucket = self.bucket_for(self.lane.position() + count)?;
        if self.lane.cache.as_ref().is_none_or(|cache| cache.bucket != bucket) {
            self.lane.passes = Default::default();
            // With other rotary frequencies, all keys must be computed again.
            let is_stale = self.lane.cache.as_ref().is_some_and(|old| {
                self.spec.positions.is_long(old.bucket) != self.spec.positions.is_long(bucket)
            });
            let again = if is_stale { self.lane.tokens[..self.lane.position()].to_vec() } else { Vec::new() };
            is_stale.then(|| self.truncate(0)).transpose()?;
            self.lane.tokens.reserve(bucket.saturating_sub(self.lane.position()));
            (self.lane.cache, self.lane.source_cache) =
                self.loading(|this @ Self { session, spec, lane, encoded, .. }| {
                    let cache = this.new_cache(Phase::Decode, bucket)?;
                    lane.cache.iter().try_for_each(|old| cache.inherit(old, 0..lane.position(), 0))?;
                    let filed = |encoded: &Encoded| {
                        let cache = KvCache::new(
                            session,
                            Phase::Decode,
                            bucket,
                            port::SOURCE_MASK,
                            &spec.source_ports(bucket),
                        )?;
                        encoded.file_in(&cache).map(|()| cache)
                    };
                    Ok((Some(cache), encoded.as_ref().map(filed).transpose()?))
                })?;
            again.chunks(self.spec.prefill_width).try_for_each(|chunk| self.run(Phase::Prefill, chunk))?;
        }
        Ok(())
    }

    fn new_cache(&self, phase: Phase, bucket: usize) -> Result<KvCache> {
        let ports = (0..self.spec.stages.len())
            .map(|stage| (port::CACHED.map(String::from), self.spec.cache_shape(phase, bucket, stage)));
        KvCache::new(&self.session, phase, bucket, port::MASK, &Vec::from_iter(ports))
    }

    fn last_hidden(&self, phase: Phase) -> &BoundPort {
        self.last_hidden[phase as usize].as_ref().expect("only phases that exist are run")
    }

    /// Gives its index, for [`Self::restart`]. `terms` takes a layer and a module's index.
    pub fn add_adapter(&mut self, terms: &dyn Fn(usize, usize) -> Terms) -> Result<usize> {
        self.adapters.push(adapter::ports(&self.session, &self.spec, terms)?);
        Ok(self.adapters.len() - 1)
    }

    fn load_pass(&self, phase: Phase, cache: &KvCache, adapter: usize) -> Result<Pass> {
        let tokens = self.spec.tokens(phase);
        let fresh = |stage: usize, name: &str, shape| {
            shaped(self.session.port(&phase.stage_function(cache.bucket, stage), name)?, shape)
        };
        let hidden_shape = [1, 1, tokens, self.spec.width];
        let hidden = fresh(0, port::HIDDEN, hidden_shape)?;
        let places = Places::new(&self.session, &self.spec, phase, cache.bucket, &self.bias_table)?;
        let (mut stages, mut new_rows, mut incoming) = (Vec::new(), Vec::new(), hidden.buffer.clone());
        for (stage, [keys, values]) in cache.stages.iter().enumerate() {
            let outgoing = match stage + 1 == cache.stages.len() {
                true => self.last_hidden(phase).buffer.clone(),
                false => fresh(stage, port::NEXT_HIDDEN, hidden_shape)?.buffer,
            };
            let function = phase.stage_function(cache.bucket, stage);
            let rows = |name, cached| {
                KvCache::rows_for(cached, self.session.port(&function, name)?, self.spec.layout(phase))
            };
            let new = [rows(port::NEW[0], keys)?, rows(port::NEW[1], values)?];
            let buffers = [
                (port::HIDDEN, &incoming),
                (port::MASK, &cache.mask.buffer),
                (port::CACHED[0], &keys.buffer),
                (port::CACHED[1], &values.buffer),
                (port::NEXT_HIDDEN, &outgoing),
                (port::NEW[0], &new[0]),
                (port::NEW[1], &new[1]),
            ];
            let names = port::source(stage);
            let source = self.lane.source_cache.iter().flat_map(|cache| {
                let [keys, values] = &cache.stages[stage];
                [
                    (port::SOURCE_MASK, &cache.mask.buffer),
                    (&names[0], &keys.buffer),
                    (&names[1], &values.buffer),
                ]
            });
            let adapter =
                self.adapters[adapter][stage].iter().map(|port| (port.spec.name.as_str(), &port.buffer));
            stages.push(self.session.load(
                &function,
                &Vec::from_iter(buffers.into_iter().chain(places.buffers()).chain(source).chain(adapter)),
            )?);
            new_rows.push(new);
            incoming = outgoing;
        }
        Ok(Pass { stages, hidden, places, new_rows })
    }

    fn run(&mut self, phase: Phase, tokens: &[u32]) -> Result<()> {
        self.compute(phase, tokens)?;
        self.append(phase, tokens)
    }

    /// Runs the stages on up to one pass's width of tokens. The last is repeated as padding, which
    /// causal attention keeps from the others.
    fn compute(&mut self, phase: Phase, tokens: &[u32]) -> Result<()> {
        if self.lane.passes[phase as usize].is_none() {
            self.lane.passes[phase as usize] = Some(self.loading(|this| {
                this.load_pass(
                    phase,
                    this.lane.cache.as_ref().expect("room is made first"),
                    this.lane.adapter,
                )
            })?);
        }
        let len = self.lane.position();
        let pass = self.lane.passes[phase as usize].as_mut().expect("it was just loaded");
        for row in 0..self.spec.tokens(phase) {
            let (token, position) =
                (tokens[row.min(tokens.len() - 1)], (len + row).min(self.spec.context - 1));
            self.tables.read([token as usize, position, 0], &mut self.rows[0])?;
            pass.hidden.write_row(row, 0, &self.rows[0])?;
        }
        pass.places.follow(&[len])?;
        pass.stages.iter().try_for_each(Call::run)
    }

    /// Adds the rows that a pass has computed for its first `tokens` to the cache.
    fn append(&mut self, phase: Phase, tokens: &[u32]) -> Result<()> {
        let pass = self.lane.passes[phase as usize].as_ref().expect("it has just run");
        let positions = self.lane.position()..self.lane.position() + tokens.len();
        self.lane.cache.iter().try_for_each(|cache| cache.append(&pass.new_rows, positions.clone()))?;
        self.lane.tokens.extend(tokens);
        Ok(())
    }

    fn load_head(&self, phase: Phase) -> Result<Head> {
        let name = phase.head_function();
        let logits = shaped(
            self.session.port(&name, port::LOGITS)?,
            [1, 1, self.spec.tokens(phase), self.spec.vocabulary],
        )?;
        let buffers = [(port::HIDDEN, &self.last_hidden(phase).buffer), (port::LOGITS, &logits.buffer)];
        let call = self.session.load(&name, &buffers)?;
        let mean = || shaped(call.port(port::MEAN_LOGIT)?.clone(), [1, 1, self.spec.tokens(phase), 1]);
        Ok(Head { mean: self.spec.centres_logits.then(mean).transpose()?, call, logits })
    }

    /// Gives the number of rows that `visit` saw.
    fn run_head(
        &mut self,
        phase: Phase,
        rows: impl IntoIterator<Item = usize>,
        visit: Visit<'_>,
    ) -> Result<usize> {
        if self.heads[phase as usize].is_none() {
            self.heads[phase as usize] = Some(self.loading(|this| this.load_head(phase))?);
        }
        let (head, bytes) =
            (self.heads[phase as usize].as_ref().expect("it was just loaded"), self.session.host_bytes());
        head.call.run()?;
        let mut seen = 0;
        for row in rows {
            head.logits.read_row(row, &mut self.rows[1]);
            if let Some(port) = &head.mean {
                let mut mean = [0.0];
                port.read_row(row, &mut mean);
                self.rows[1].iter_mut().for_each(|logit| *logit += mean[0]);
            }
            check_finite(&self.rows[1], "logits")?;
            if let Some(cap) = self.spec.logit_cap {
                self.rows[1].iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
            }
            // A norm whose squares overflow fp32 gives zeros, as does one of a row of zeros.
            if self.rows[1].iter().all(|&logit| logit == 0.0) {
                self.last_hidden[phase as usize]
                    .iter()
                    .for_each(|hidden| hidden.read_row(row, &mut self.rows[0]));
                check_finite(
                    &[self.rows[0].iter().map(|value| value * value).sum()],
                    "activations, squared in fp32,",
                )?;
            }
            seen += 1;
            if visit(&self.rows[1]).is_break() {
                break;
            }
        }
        self.uncounted_bytes += self.session.host_bytes() - bytes;
        Ok(seen)
    }
}
