//! Measures the ranges that the compiler scales by, by running a module in fp32 on samples.

use std::sync::{Arc, Mutex};

use anekit_base::Result;
use anekit_compiler::{Module, RangeKey, Ranges};
use anekit_ir::{Graph, Value};

use crate::device::{Devices, Processor, lock};
use crate::{Session, Settings};

/// Sees each value with its name and the length of its rows.
#[derive(Clone)]
pub(crate) struct Recorder(Arc<Tap>);

type Tap = dyn Fn(&RangeKey, &[f32], usize) + Send + Sync;

/// A [`Recorder`] that knows one graph's values.
pub(crate) struct GraphRecorder {
    recorder: Recorder,
    graph: Arc<Graph>,
    keys: Vec<Option<RangeKey>>,
}

impl Recorder {
    pub fn for_graph(&self, graph: &Arc<Graph>) -> GraphRecorder {
        GraphRecorder { recorder: self.clone(), graph: graph.clone(), keys: Ranges::keys(graph) }
    }
}

impl GraphRecorder {
    pub fn record(&self, value: Value, values: &[f32]) {
        if let Some(key) = &self.keys[value.index()] {
            (self.recorder.0)(key, values, self.graph.ty(value).width());
        }
    }
}

/// Whatever runs in its sessions widens its ranges.
pub struct Calibration {
    ranges: Arc<Mutex<Ranges>>,
    device: Processor,
}

impl Calibration {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self::on(&settings.processor()?))
    }

    pub fn on(host: &Processor) -> Self {
        let ranges = Arc::<Mutex<Ranges>>::default();
        let widened = ranges.clone();
        Self {
            ranges,
            ..Self::tapped(host, move |key, values, width| lock(&widened).record(key, values, width))
        }
    }

    /// One that shows the values to `tap`, and keeps no ranges.
    pub(crate) fn tapped(
        host: &Processor,
        tap: impl Fn(&RangeKey, &[f32], usize) + Send + Sync + 'static,
    ) -> Self {
        Self { device: host.recording(Recorder(Arc::new(tap))), ranges: Arc::default() }
    }

    pub fn session(&self, module: &Module) -> Session {
        let graphs = module.functions.iter().map(|(name, function)| (name.clone(), function.graph().clone()));
        Session::of_graphs(Devices::only(self.device.clone()), graphs)
    }

    pub fn ranges(&self) -> Ranges {
        lock(&self.ranges).clone()
    }
}
