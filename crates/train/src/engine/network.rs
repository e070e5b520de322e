//! A chain of blocks on a device: forward, backward and the update.

use std::time::{Duration, Instant};

use anekit_base::{Error, ErrorKind, Result};
use anekit_ir::Tensor;
use anekit_kernels::AdamStep;
use anekit_runtime::device::Devices;
use anekit_runtime::{BoundPort, Session, Settings};

use super::chain::{Chain, Link};
use super::kind::Work;
use super::loss_scale::LossScale;
use super::scales::Seeds;
use super::{Block, Parameters, Use, port};
use crate::export::Array;
use crate::peers::Peers;

const UNSEEDED: Seeds = Seeds { scale: 1.0, are_adjustable: false };
/// The stored arrays besides the parameters': the count of updates with the peak that sets the loss
/// scale, and every program's sizes.
const COUNTERS: &str = "counters";
const SIZES: &str = "sizes";

#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub weight_decay: f32,
    /// The longest that the gradient of all parameters may be.
    pub clip: Option<f32>,
    /// Where the loss scale starts; without it, where the first gradients suggest.
    pub loss_scale: Option<f32>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub forward: Duration,
    pub backward: Duration,
    /// The host's work on parameters, which on the engine overlaps the other two.
    pub update: Duration,
    pub exchange: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    pub loss: f64,
    pub targets: usize,
    /// Before clipping; 0 for a skipped step.
    pub gradient_norm: f32,
    pub loss_scale: f32,
    pub skipped: bool,
    pub times: Times,
}

/// What has happened since the last update.
#[derive(Default)]
struct Progress {
    times: Times,
    loss_scale: f32,
    gradient_peak: f32,
    overflowed: bool,
}

pub struct Network {
    session: Session,
    pub parameters: Parameters,
    links: Vec<Link>,
    pub recomputes: bool,
    optimizer: AdamW,
    loss_scale: LossScale,
    updates: u32,
    progress: Progress,
    reported_busy: Duration,
    /// Room for the small arrays of [`Self::state`].
    stored_scales: Vec<f32>,
    pub work: Work,
}

impl Network {
    /// Each block comes with its name, and with what its weight ports hold.
    pub fn new(
        blocks: Vec<(String, Block, Vec<Use>)>,
        mut parameters: Parameters,
        optimizer: AdamW,
        devices: Devices,
        settings: &Settings,
    ) -> Result<Self> {
        let Chain { session, links, work, recomputes } =
            Chain::load(&blocks, &mut parameters, devices, settings)?;
        Ok(Self {
            session,
            parameters,
            links,
            recomputes,
            optimizer,
            loss_scale: optimizer.loss_scale.map(LossScale::starting_at).unwrap_or_default(),
            updates: 0,
            progress: Progress::default(),
            reported_busy: Duration::ZERO,
            stored_scales: Vec::new(),
            work,
        })
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    /// A port of the first block, if its programs have it.
    pub fn bottom_port(&self, name: &str) -> Option<&BoundPort> {
        self.links[0].port(name)
    }

    /// A [`port::SHARED`] input, if any block reads it.
    pub fn shared_port(&self, name: &str) -> Option<&BoundPort> {
        self.links.iter().find_map(|link| link.port(name))
    }

    /// The bytes that the host has read or written so far.
    pub fn host_bytes(&mut self) -> u64 {
        self.session.host_bytes() + self.parameters.traffic()
    }

    /// The estimated time on the chip of a step that runs the chain `passes` times and moves `host_bytes`.
    pub fn estimate_ms(&self, passes: usize, host_bytes: u64) -> Option<f64> {
        /// Half of the M4's 120 GB/s, in bytes a millisecond.
        const HOST_SPEED: f64 = 60e6;
        let (engine, host) = (self.work.estimate_ms * passes as f64, host_bytes as f64 / HOST_SPEED);
        // Most of the host's work is the update, which overlaps one forward pass: a third of a pass.
        let overlap = host.min(self.work.estimate_ms / 3.0);
        self.session.device().chip().map(|_| engine + host - overlap)
    }

    pub fn device(&self) -> String {
        self.session.device().name()
    }

    pub fn top_port(&self, name: &str) -> Option<&BoundPort> {
        self.links[self.links.len() - 1].port(name)
    }

    /// Runs the chain as the first half of a step.
    pub fn forward(&mut self) -> Result<()> {
        let count = self.links.iter().filter(|link| !link.is_fused).count();
        self.run_forward(count)
    }

    /// Runs the whole chain, and leaves no trace in later steps.
    pub fn predict(&mut self) -> Result<()> {
        let sizes: Vec<_> = self.links.iter().map(|link| link.forward.sizes.clone()).collect();
        let (times, outcome) = (self.progress.times, self.run_forward(self.links.len()));
        self.links.iter_mut().zip(sizes).for_each(|(link, sizes)| link.forward.sizes = sizes);
        self.progress.times = times;
        outcome
    }

    fn run_forward(&mut self, count: usize) -> Result<()> {
        let start = self.clock();
        let mut refresh = |link: Option<&Link>| {
            link.iter()
                .flat_map(|link| &link.weights)
                .for_each(|used| self.parameters.refresh(used.parameter));
        };
        refresh(self.links.first());
        for index in 0..count {
            let (link, above) = self.links[index..].split_first_mut().expect("the link exists");
            link.forward.run(UNSEEDED, || refresh(above.first())).map_err(|error| link.explain(error))?;
        }
        self.progress.times.forward += self.clock().saturating_duration_since(start);
        Ok(())
    }

    /// Stands still while the host works on parameters.
    fn clock(&self) -> Instant {
        Instant::now() - self.parameters.busy()
    }

    /// Adds to the parameters' gradients. `seed` writes the top block's seeds, whose true peak is `peak`,
    /// times the scale that it is given. Gives the scale of the first block's input gradient, or `None`
    /// if the loss scale was too high.
    pub fn backward(
        &mut self,
        peak: f32,
        seed: impl FnOnce(&Self, f32) -> Result<()>,
    ) -> Result<Option<f32>> {
        let (start, is_fp16) = (self.clock(), self.session.device().chip().is_some());
        let guess = if is_fp16 { LossScale::for_seeds(peak) } else { 1.0 };
        let known = self.loss_scale.get().filter(|_| is_fp16);
        let mut seeds = Seeds { scale: known.unwrap_or(guess), are_adjustable: is_fp16 && known.is_none() };
        self.progress.loss_scale = seeds.scale;
        self.progress.gradient_peak = self.progress.gradient_peak.max(peak);

        self.parameters.release_buffers();
        let mut outcome = seed(self, seeds.scale);
        let top = self.links.len() - 1;
        for index in (0..=top).rev() {
            let (link, above) = self.links[index..].split_first_mut().expect("the link exists");
            if self.recomputes && !link.is_fused {
                // Its inputs and its factors are as they were, so it stores the same bits.
                link.forward.call.run().map_err(|error| link.explain(error))?;
            }
            let gather = || above.iter().take(1).for_each(|link| link.gather(&mut self.parameters));
            match outcome.and_then(|()| link.backward.run(seeds, gather)) {
                Err(error) if error.kind() == ErrorKind::Overflow && !seeds.are_adjustable => {
                    self.progress.overflowed = true;
                    return Ok(None);
                }
                other => other.map_err(|error| link.explain(error))?,
            }
            seeds = Seeds {
                scale: link.backward.scale_of(&port::gradient(port::INPUT)),
                are_adjustable: is_fp16,
            };
            outcome = Ok(());
        }
        self.links[0].gather(&mut self.parameters);
        self.progress.times.backward += self.clock().saturating_duration_since(start);
        let progress = &mut self.progress;
        progress.gradient_peak = progress.gradient_peak.max(self.links[top].backward.sizes.gradient_peak());
        Ok(Some(seeds.scale))
    }

    /// Ends a step. It is skipped if a gradient overflowed on any rank.
    pub fn update(&mut self, rate: f32, peers: &dyn Peers) -> Result<Outcome> {
        let Progress { mut times, loss_scale, gradient_peak, overflowed } =
            std::mem::take(&mut self.progress);
        let mut shared = [vec![f32::from(overflowed), gradient_peak], self.scales()].concat();
        let start = Instant::now();
        peers.max(&mut shared)?;
        self.parameters.sum_gradients(peers)?;
        times.exchange = start.elapsed();
        self.set_scales(&shared[2..]);
        let skipped = shared[0] > 0.0;
        self.loss_scale = self.loss_scale.after(shared[1], skipped);
        if skipped {
            self.parameters.clear_gradients();
            return Ok(Outcome { loss_scale, skipped, times, ..Outcome::default() });
        }
        let gradient_norm = self.parameters.gradient_norm() as f32;
        times.update =
            self.parameters.busy() - std::mem::replace(&mut self.reported_busy, self.parameters.busy());
        if !gradient_norm.is_finite() {
            self.parameters.clear_gradients();
            return Err(diverged("the gradient"));
        }
        let AdamW { weight_decay, clip, .. } = self.optimizer;
        let gradient_factor = clip.map_or(1.0, |clip| (clip / (gradient_norm + 1e-6)).min(1.0));
        self.updates = self.updates.saturating_add(1).min(1 << f32::MANTISSA_DIGITS);
        self.parameters.schedule(AdamStep { number: self.updates, rate, weight_decay, gradient_factor });
        Ok(Outcome { gradient_norm, loss_scale, times, ..Outcome::default() })
    }

    fn scales(&self) -> Vec<f32> {
        let sizes = self.links.iter().flat_map(|link| [&link.forward.sizes.0, &link.backward.sizes.0]);
        [self.updates as f32, self.loss_scale.0].into_iter().chain(sizes.flatten().copied()).collect()
    }

    /// Sizes that were measured on other programs are left out: they are soon measured again.
    fn set_scales(&mut self, scales: &[f32]) {
        let fits = scales.len() == self.scales().len();
        (self.updates, self.loss_scale) = (scales[0] as u32, LossScale(scales[1]));
        let sizes =
            self.links.iter_mut().flat_map(|link| [&mut link.forward.sizes.0, &mut link.backward.sizes.0]);
        sizes.flatten().zip(&scales[2..]).filter(|_| fits).for_each(|(size, &stored)| *size = stored);
    }

    /// All that a later process needs to go on bit for bit.
    pub fn state(&mut self) -> Vec<Array<'_>> {
        self.stored_scales = self.scales();
        let mut arrays = self.parameters.state();
        let (counters, sizes) = self.stored_scales.split_at(2);
        for (name, values) in [(COUNTERS, counters), (SIZES, sizes)] {
            arrays.push(Array { name: name.into(), shape: vec![values.len()], values });
        }
        arrays
    }

    pub fn restore(&mut self, read: &dyn Fn(&str, &[usize]) -> Result<Tensor>) -> Result<()> {
        let sizes = read(SIZES, &[self.scales().len() - 2]).map(|sizes| sizes.to_f32()).unwrap_or_default();
        self.set_scales(&[read(COUNTERS, &[2])?.to_f32(), sizes].concat());
        self.parameters.restore(read)
    }
}

pub fn diverged(what: &str) -> Error {
    let remedy = "lower the learning rate, and check that the weights and inputs are finite";
    Error::new(ErrorKind::Overflow, format!("{what} is not finite: training has diverged"), remedy)
}
