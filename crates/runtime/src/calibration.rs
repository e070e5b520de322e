//! Measures the ranges that the compiler scales by, by running a module in fp32 on samples.

use std::sync::{Arc, Mutex};

use anekit_compiler::{Module, RangeKey, Ranges};
use anekit_ir::{Graph, Value};

use crate::Session;
use crate::device::{Devices, Processor, lock};

/// Sees each value of one program as it is made.
pub(crate) type Tap = Box<dyn Fn(Value, &[f32]) + Send + Sync>;

/// Gives each program that is loaded its [`Tap`].
#[derive(Clone)]
pub(crate) struct Recorder(Arc<MakeTap>);

type MakeTap = dyn Fn(&Arc<Graph>) -> Tap + Send + Sync;

impl Recorder {
    pub fn new(make_tap: impl Fn(&Arc<Graph>) -> Tap + Send + Sync + 'static) -> Self {
        Self(Arc::new(make_tap))
    }

    pub fn for_graph(&self, graph: &Arc<Graph>) -> Tap {
        (self.0)(graph)
    }
}

/// Whatever runs in its sessions widens its ranges.
pub struct Calibration {
    ranges: Arc<Mutex<Ranges>>,
    device: Processor,
}

impl Calibration {
    pub fn on(host: &Processor) -> Self {
        let ranges = Arc::<Mutex<Ranges>>::default();
        let widened = ranges.clone();
        Self {
            ranges,
            ..Self::tapped(host, move |key, values, width| lock(&widened).record(key, values, width))
        }
    }

    /// One that shows `tap` each value with its name and the length of its rows, and keeps no ranges.
    pub(crate) fn tapped(
        host: &Processor,
        tap: impl Fn(&RangeKey, &[f32], usize) + Send + Sync + 'static,
    ) -> Self {
        let tap = Arc::new(tap);
        let recorder = Recorder::new(move |graph| {
            let (tap, keys, graph) = (tap.clone(), Ranges::keys(graph), graph.clone());
            Box::new(move |value, values| {
                keys[value.index()].iter().for_each(|key| tap(key, values, graph.ty(value).width()))
            })
        });
        Self { device: host.recording(recorder), ranges: Arc::default() }
    }

    pub fn session(&self, module: &Module) -> Session {
        let graphs = module.functions.iter().map(|(name, function)| (name.clone(), function.graph().clone()));
        Session::of_graphs(Devices::only(self.device.clone()), graphs)
    }

    pub fn ranges(&self) -> Ranges {
        lock(&self.ranges).clone()
    }
}
