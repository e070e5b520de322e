//! One session's provider: its options, the nodes that it takes, and the pieces that it makes of them.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::ptr::null;

use anekit_base::{Error, Event, Reporter, Result};
use anekit_runtime::Settings;
use ort_sys::{OrtGraph, OrtNode, OrtSessionOptions};

use crate::abi::{FusionOptions, Opaque, ProviderTable, Status, VERSION};
use crate::api::{Api, Log, get, items, text};
use crate::claims::{self, Candidate};
use crate::graph::{Graph, Node};
use crate::piece::Piece;

const NAME: &CStr = c"AnekitExecutionProvider";
/// What ONNX Runtime puts before a provider's options, among those of the session.
const OPTION_PREFIX: &str = "ep.anekitexecutionprovider.";

#[repr(C)]
pub struct Provider {
    table: ProviderTable,
    api: Api,
    log: Log,
    settings: Settings,
}

pub extern "C" fn name(_: Opaque) -> *const c_char {
    NAME.as_ptr()
}

impl Provider {
    /// # Safety
    /// `options` are alive.
    pub unsafe fn new(api: Api, log: Log, options: *const OrtSessionOptions) -> Result<Self> {
        // SAFETY: the pairs are a copy of ours, and their texts are copied before it is released.
        let entries: Vec<_> = unsafe {
            let (pairs, mut keys, mut values, mut count) =
                (get!(api, GetSessionOptionsConfigEntries(options))?, null(), null(), 0);
            (api.0.GetKeyValuePairs)(pairs, &mut keys, &mut values, &mut count);
            let entries = items(keys, count).iter().zip(items(values, count));
            let entries = entries.map(|(&key, &value)| (text(key), text(value))).collect();
            (api.0.ReleaseKeyValuePairs)(pairs);
            entries
        };
        let reporter = Reporter::new(move |event| match event {
            Event::Notice(text) => log.warn(text),
            Event::Working(text) => log.inform(text),
            _ => {}
        });
        let mut settings = Settings { reporter, ..Settings::default() };
        for (key, value) in &entries {
            match key.strip_prefix(OPTION_PREFIX) {
                Some(key) if !settings.set(key, value)? => {
                    return Err(Error::invalid(
                        format!("there is no option `{key}`"),
                        format!("use {}", Settings::KEYS),
                    ));
                }
                None if key == "ep.context_enable" && value == "1" => {
                    return Err(Error::unsupported(
                        "writing an EPContext model is not implemented",
                        "leave that out: anekit's compile cache keeps the programs",
                    ));
                }
                _ => {}
            }
        }
        log.inform(&format!("running on {}", settings.open_devices(None)?.engine.name()));
        let table =
            ProviderTable { version: VERSION, name, capability, compile, release_pieces, rest: [0; _] };
        Ok(Self { table, api, log, settings })
    }

    /// The groups of nodes to fuse.
    fn claim<'a>(&self, graph: Graph<'a>) -> Result<Vec<Vec<Node<'a>>>> {
        let (opset, nodes) = (graph.opset()?, graph.nodes()?);
        // Branches are offered before the graph around them, where their `If` is taken whole.
        if graph
            .parent()?
            .is_some_and(|parent| parent.read().and_then(|read| claims::judge(&read, opset)).is_ok())
        {
            return Ok(Vec::new());
        }
        let candidate = |node: &Node<'_>| {
            let (reads, gives) = node.links()?;
            Ok(Candidate { reads, gives, verdict: node.read().and_then(|read| claims::judge(&read, opset)) })
        };
        let mut candidates = nodes.iter().map(candidate).collect::<Result<Vec<_>>>()?;
        let groups = claims::groups(&mut candidates);

        let mut declined = BTreeMap::<_, Vec<_>>::new();
        for (node, candidate) in nodes.iter().zip(&candidates) {
            if let Err(reason) = &candidate.verdict {
                declined.entry(reason.cause()).or_default().push(node);
            }
        }
        for (reason, nodes) in declined {
            self.log.warn(&format!(
                "left {} node(s) to ONNX Runtime, the first being {}: {reason}",
                nodes.len(),
                nodes[0].title()?
            ));
        }
        let taken: usize = groups.iter().map(Vec::len).sum();
        self.log.inform(&format!("took {taken} of {} node(s), in {} piece(s)", nodes.len(), groups.len()));
        Ok(groups.iter().map(|group| group.iter().map(|&index| nodes[index]).collect()).collect())
    }
}

unsafe extern "C" fn capability(provider: Opaque, graph: *const OrtGraph, support: Opaque) -> Status {
    // SAFETY: `provider` is ours, and the graph with its nodes and `support` outlive the call.
    unsafe {
        let provider = &*provider.cast::<Provider>();
        let (api, options) = (provider.api, FusionOptions { version: VERSION, drops_constants: true });
        api.status_of(|| {
            provider.claim(Graph::new(api, graph))?.iter().try_for_each(|group| {
                let nodes = Vec::from_iter(group.iter().map(Node::pointer));
                api.checked((api.plugins().fuse)(support, nodes.as_ptr(), nodes.len(), &options))
            })
        })
    }
}

unsafe extern "C" fn compile(
    provider: Opaque,
    graphs: *const *const OrtGraph,
    fused: *const *const OrtNode,
    count: usize,
    pieces: *mut Opaque,
    _contexts: Opaque,
) -> Status {
    // SAFETY: `provider` is ours, the three arrays have `count` entries, and a piece copies what it reads.
    unsafe {
        let Provider { api, settings, .. } = &*provider.cast::<Provider>();
        api.status_of(|| {
            let made = items(graphs, count).iter().zip(items(fused, count));
            let made = made.map(|(&graph, &node)| {
                Piece::new(*api, Graph::new(*api, graph), Node::new(*api, node), settings)
            });
            for (index, piece) in made.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
                pieces.add(index).write(Box::into_raw(Box::new(piece)).cast());
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn release_pieces(_: Opaque, pieces: *const Opaque, count: usize) {
    // SAFETY: they are the boxes that `compile` gave, or null where it failed.
    unsafe {
        let made = items(pieces, count).iter().filter(|piece| !piece.is_null());
        made.for_each(|piece| drop(Box::from_raw(piece.cast::<Piece>())));
    }
}
