//! The engine's energy and power states, from counters that IOReport keeps for the whole system.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::platform::Subscription;
use crate::types::unavailable;
use crate::{Engine, Failure};

/// Some systems bring the energy counters up to date only about every two seconds.
const LONGEST_UPDATE_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChannelKind {
    Energy,
    /// The time spent in each of a set of power states or clock steps.
    States,
}

/// One of the engine's IOReport channels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PowerChannel {
    pub kind: ChannelKind,
    pub group: String,
    /// Empty if there is none.
    pub subgroup: String,
    pub name: String,
    /// As the channel declares it, such as `mJ` or `24Mticks`.
    pub unit: String,
}

impl PowerChannel {
    /// Joules or seconds for each count; `None` for a unit that is not known.
    fn scale(&self) -> Option<f64> {
        Some(match (self.kind, self.unit.as_str()) {
            (ChannelKind::Energy, "J") | (ChannelKind::States, "s") => 1.0,
            (ChannelKind::Energy, "mJ") | (ChannelKind::States, "ms") => 1e-3,
            (ChannelKind::Energy, "uJ" | "µJ") | (ChannelKind::States, "us" | "µs") => 1e-6,
            (ChannelKind::Energy, "nJ") | (ChannelKind::States, "ns") => 1e-9,
            (ChannelKind::Energy, "pJ") => 1e-12,
            (ChannelKind::States, "24Mticks") => 1.0 / 24e6,
            _ => return None,
        })
    }
}

/// A channel's running totals: one for each state, or a single one with no name.
#[derive(Clone, Debug)]
pub(crate) struct Totals {
    pub channel: PowerChannel,
    pub counts: Vec<(String, i64)>,
    /// Changes whenever the driver brings an energy counter up to date, if it says so.
    pub stamp: Option<u64>,
}

/// The counters at one moment.
#[derive(Clone, Debug)]
struct Snapshot {
    taken: Instant,
    totals: Vec<Totals>,
}

/// The end of one interval and the start of the next.
#[derive(Clone, Debug)]
pub struct PowerSample {
    asked: Snapshot,
    /// After the next update, when its energy includes everything before `asked`. `None` if none came.
    settled: Option<Snapshot>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StateTime {
    /// Such as `ANE0` or `SOC0_ANE_F1`.
    pub channel: String,
    /// Such as `ACT` or `INACT`.
    pub state: String,
    pub time: Duration,
}

/// What happened between two samples, whichever process caused it.
#[derive(Clone, Debug, PartialEq)]
pub struct PowerReading {
    pub elapsed: Duration,
    /// Summed over the machine's engines; or why it is unavailable.
    pub joules: Result<f64, Failure>,
    /// Empty where the system gives none. The states of one channel add up to about `elapsed`.
    pub states: Vec<StateTime>,
}

/// Needs no root.
pub struct PowerMeter {
    subscription: Subscription,
    first: Snapshot,
    /// A counter that stands still is either an idle engine's or one that the system keeps from us.
    has_energy_moved: AtomicBool,
    /// An update was waited for in vain, so no more are.
    is_stale: AtomicBool,
}

impl PowerMeter {
    /// Fails as [`crate::FailureKind::Unavailable`] where the system has no channel for the engine.
    pub fn open() -> Result<PowerMeter, Failure> {
        let subscription = Subscription::open()?;
        let first = Snapshot::take(&subscription)?;
        if first.totals.is_empty() {
            return Err(unavailable("IOReport gives no readings of the Neural Engine's channels"));
        }
        Ok(PowerMeter { subscription, first, has_energy_moved: false.into(), is_stale: false.into() })
    }

    pub fn channels(&self) -> Vec<PowerChannel> {
        self.first.totals.iter().map(|totals| totals.channel.clone()).collect()
    }

    /// Waits for the energy counters' next update, which can take seconds. Keep the engine idle meanwhile: it
    /// then draws nothing, and the wait belongs to neither interval.
    pub fn sample(&self) -> Result<PowerSample, Failure> {
        let asked = Snapshot::take(&self.subscription)?;
        let settled = self.after_update(&asked)?;
        if settled.as_ref().is_some_and(|now| joules(&self.first, now).is_ok_and(|joules| joules > 0.0)) {
            self.has_energy_moved.store(true, Ordering::Relaxed);
        }
        Ok(PowerSample { asked, settled })
    }

    fn after_update(&self, asked: &Snapshot) -> Result<Option<Snapshot>, Failure> {
        let patience = LONGEST_UPDATE_WAIT.min(Engine::get()?.timing().evaluate);
        let is_updated = |(now, then): (&Totals, &Totals)| now.stamp.is_none() || now.stamp != then.stamp;
        while !self.is_stale.load(Ordering::Relaxed) {
            let now = Snapshot::take(&self.subscription)?;
            if now.totals.iter().zip(&asked.totals).all(is_updated) {
                return Ok(Some(now));
            }
            self.is_stale.store(now.taken - asked.taken > patience, Ordering::Relaxed);
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(None)
    }

    /// Zero joules are believed only once a sample has seen the counter move, so read an idle interval after
    /// a busy one has been sampled.
    pub fn between(&self, earlier: &PowerSample, later: &PowerSample) -> PowerReading {
        let believed = |joules| match self.has_energy_moved.load(Ordering::Relaxed) {
            true => Ok(joules),
            false => Err(unavailable("the engine's energy counter does not move, as on macOS 27")),
        };
        let (start, end) = (earlier.settled.as_ref().unwrap_or(&earlier.asked), &later.asked);
        PowerReading {
            elapsed: end.taken.saturating_duration_since(start.taken),
            joules: match (&earlier.settled, &later.settled) {
                (Some(earlier), Some(later)) => joules(earlier, later).and_then(believed),
                _ => Err(unavailable("the system does not keep the engine's energy counter up to date")),
            },
            states: states(start, end),
        }
    }
}

impl Snapshot {
    fn take(subscription: &Subscription) -> Result<Snapshot, Failure> {
        Ok(Snapshot { totals: subscription.read()?, taken: Instant::now() })
    }

    /// Each channel of this kind, with its counts' growth since `earlier` in joules or seconds.
    fn growth<'a>(
        &'a self,
        earlier: &'a Snapshot,
        kind: ChannelKind,
    ) -> impl Iterator<Item = Result<(&'a Totals, Vec<f64>), Failure>> {
        // Two dies may have channels of one name, so they are paired by position.
        let of_kind = self.totals.iter().enumerate().filter(move |(_, totals)| totals.channel.kind == kind);
        of_kind.map(|(position, now)| {
            let PowerChannel { name, unit, .. } = &now.channel;
            let unknown = || unavailable(format!("the channel {name} counts in the unknown unit `{unit}`"));
            let scale = now.channel.scale().ok_or_else(unknown)?;
            let is_same =
                |then: &&Totals| then.channel == now.channel && then.counts.len() == now.counts.len();
            let grown = |((_, now), (_, then)): (&(String, i64), &(String, i64))| {
                now.checked_sub(*then).filter(|&count| count >= 0).map(|count| count as f64 * scale)
            };
            let then = earlier.totals.get(position).filter(is_same);
            let growth = then.and_then(|then| now.counts.iter().zip(&then.counts).map(grown).collect());
            Ok((now, growth.ok_or_else(|| unavailable(format!("the channel {name} was reset")))?))
        })
    }
}

fn joules(earlier: &Snapshot, later: &Snapshot) -> Result<f64, Failure> {
    let channels = later.growth(earlier, ChannelKind::Energy).collect::<Result<Vec<_>, _>>()?;
    if channels.is_empty() {
        return Err(unavailable("IOReport has no energy channel for the Neural Engine"));
    }
    Ok(channels.iter().flat_map(|(_, growth)| growth).sum())
}

fn states(earlier: &Snapshot, later: &Snapshot) -> Vec<StateTime> {
    // Time always passes in some state, so a channel in which none did is not being kept.
    let channels = later.growth(earlier, ChannelKind::States).flatten();
    let kept = channels.filter(|(_, growth)| growth.iter().any(|&seconds| seconds > 0.0));
    kept.flat_map(|(totals, growth)| {
        totals.counts.iter().zip(growth).map(|((state, _), seconds)| StateTime {
            channel: totals.channel.name.clone(),
            state: state.clone(),
            time: Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        })
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(kind: ChannelKind, channels: &[(&str, &[i64])]) -> Snapshot {
        let totals = channels.iter().map(|&(unit, counts)| Totals {
            channel: PowerChannel {
                kind,
                group: "".into(),
                subgroup: "".into(),
                name: "ANE".into(),
                unit: unit.into(),
            },
            stamp: None,
            counts: counts.iter().enumerate().map(|(state, &count)| (format!("S{state}"), count)).collect(),
        });
        Snapshot { taken: Instant::now(), totals: totals.collect() }
    }

    #[test]
    fn energy_is_summed_in_each_channels_own_unit() {
        let energy = |channels: &[(&str, &[i64])]| sample(ChannelKind::Energy, channels);
        let earlier = energy(&[("mJ", &[100]), ("uJ", &[7]), ("nJ", &[0])]);
        let later = energy(&[("mJ", &[2100]), ("uJ", &[500_007]), ("nJ", &[250_000_000])]);
        assert!((joules(&earlier, &later).unwrap() - 2.75).abs() < 1e-12);
        assert!(joules(&later, &earlier).unwrap_err().message.contains("reset"));
        assert!(joules(&energy(&[]), &later).unwrap_err().message.contains("reset"));
        assert!(joules(&earlier, &energy(&[])).unwrap_err().message.contains("no energy channel"));
        assert!(
            joules(&energy(&[("MJ", &[1])]), &energy(&[("MJ", &[2])])).unwrap_err().message.contains("`MJ`")
        );
    }

    #[test]
    fn ticks_become_time_and_unreadable_channels_are_left_out() {
        let times = |channels: &[(&str, &[i64])]| sample(ChannelKind::States, channels);
        let earlier = times(&[("24Mticks", &[5, 0]), ("events", &[0]), ("24Mticks", &[9, 9])]);
        let later = times(&[("24Mticks", &[6_000_005, 18_000_000]), ("events", &[4]), ("24Mticks", &[9, 9])]);
        let found: Vec<_> =
            states(&earlier, &later).into_iter().map(|it| (it.state, it.time.as_micros())).collect();
        assert_eq!(found, [("S0".into(), 250_000), ("S1".into(), 750_000)]);
    }
}
