//! Measures the ranges that the compiler scales by, by running a module in fp32 on samples.

use std::sync::{Arc, Mutex};

use anekit_base::Result;
use anekit_compiler::{Module, RangeKey, Ranges};
use anekit_ir::{Graph, Value};

use crate::device::{Devices, Processor, lock};
use crate::{Session, Settings};

#[derive(Clone, Default)]
pub(crate) struct Recorder(Arc<Mutex<Ranges>>);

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
            lock(&self.recorder.0).record(key, values, self.graph.ty(value).width());
        }
    }
}

/// Whatever runs in its sessions widens its ranges.
pub struct Calibration {
    recorder: Recorder,
    device: Processor,
}

impl Calibration {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self::on(&settings.processor()?))
    }

    pub fn on(host: &Processor) -> Self {
        let recorder = Recorder::default();
        Self { device: host.recording(recorder.clone()), recorder }
    }

    pub fn session(&self, module: &Module) -> Session {
        let graphs = module.functions.iter().map(|(name, function)| (name.clone(), function.graph().clone()));
        Session::of_graphs(Devices::only(self.device.clone()), graphs)
    }

    pub fn ranges(&self) -> Ranges {
        lock(&self.recorder.0).clone()
    }
}
