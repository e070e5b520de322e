//! Chooses an exponent for each class of values.

use std::collections::{HashMap, HashSet};

use anekit_ir::{Graph, Node, Op, Semantics, Value};

use super::ranges::{Key, Range, Ranges};
use super::roles::{Role, accumulated_terms, role};
use super::{FP16_MAX, SUM_LIMIT, WeightStatistics, exponent_reaching, exponent_within};
use crate::passes::PLAIN_SCORES;
use crate::{Chip, Module, Reason, Rule};

/// How far a computed value may exceed the samples' peak before it overflows.
const HEADROOM: f32 = 8.0;
/// The accumulator's error for one term; it grows with the root of the count.
const SUM_NOISE: f32 = 4.4e-6;
/// Sums are kept this far above that error, where fp16's own rounding outweighs it.
const ABOVE_NOISE: f32 = 4096.0;
/// Other values are kept this large, so that few of their elements are subnormal.
const COMFORTABLE: f32 = 1.0 / 1024.0;
const SMALLEST_NORMAL: f32 = 1.0 / 16384.0;
/// Where some chips overflow in slices inside the last axis, and in what meets int8 weights.
const NARROW_LIMIT: f32 = 4094.0;
/// A product shares its operand's scale only if their sizes are within this factor.
const ALIKE: f32 = 256.0;

/// The exponents that suit a value, or every member of a class.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// From here up it has full precision.
    pub wanted: i32,
    /// Below here it is subnormal, which is worse than a lack of headroom.
    pub floor: i32,
    /// Up to here it has headroom.
    pub ceiling: i32,
}

impl Window {
    const ANY: Self = Self { wanted: i32::MIN, floor: i32::MIN, ceiling: i32::MAX };

    /// The exponent with the most precision that has headroom.
    pub fn best(self) -> i32 {
        self.wanted.min(self.ceiling)
    }

    fn and(self, other: Self) -> Self {
        Self {
            wanted: self.wanted.max(other.wanted),
            floor: self.floor.max(other.floor),
            ceiling: self.ceiling.min(other.ceiling),
        }
    }
}

/// How firmly a class is held at exponent 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pin {
    Free,
    /// By a port of the user's, or as a second factor: it moves only to stay within fp16's range.
    Loose,
    /// By a function that cannot be scaled.
    Fixed,
}

struct Member {
    parent: usize,
    window: Window,
    pin: Pin,
}

/// The outcome for each value, by key.
#[derive(Default)]
pub struct Scales {
    pub(super) values: HashMap<Key, (i32, Window)>,
    pub(super) linked: HashSet<String>,
    /// Attention whose scores may pass [`PLAIN_SCORES`]. `None` without samples.
    pub(super) large_scores: Option<HashSet<Key>>,
    pub(super) chip: Chip,
}

#[derive(Default)]
struct Classes {
    ids: HashMap<Key, usize>,
    members: Vec<Member>,
    large_scores: HashSet<Key>,
}

impl Classes {
    fn id(&mut self, key: &Key) -> usize {
        *self.ids.entry(key.clone()).or_insert_with(|| {
            self.members.push(Member { parent: self.members.len(), window: Window::ANY, pin: Pin::Free });
            self.members.len() - 1
        })
    }

    fn root(&mut self, mut id: usize) -> usize {
        while self.members[id].parent != id {
            self.members[id].parent = self.members[self.members[id].parent].parent;
            id = self.members[id].parent;
        }
        id
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.root(a), self.root(b));
        self.members[b].parent = a;
    }

    fn pin(&mut self, id: usize, pin: Pin) {
        self.members[id].pin = self.members[id].pin.max(pin);
    }

    fn narrow(&mut self, id: usize, window: Window) {
        self.members[id].window = self.members[id].window.and(window);
    }
}

/// `reasons` says which values of each function are made in fp32.
pub fn solve(
    module: &Module,
    chip: Chip,
    ranges: Option<&Ranges>,
    reasons: &[Vec<Option<Reason>>],
    weights: &mut WeightStatistics,
) -> Scales {
    let Some(ranges) = ranges else { return Scales::default() };
    let (mut classes, links) = (Classes::default(), module.link_leaders());
    for ((_, function), reasons) in module.functions.iter().zip(reasons) {
        add_function(&mut classes, (&function.graph, reasons), &links, chip, ranges, weights);
    }
    let mut totals = vec![(Window::ANY, Pin::Free); classes.members.len()];
    for id in 0..totals.len() {
        let (total, member) = (&mut totals[classes.root(id)], &classes.members[id]);
        *total = (total.0.and(member.window), total.1.max(member.pin));
    }
    let ids = std::mem::take(&mut classes.ids);
    let choose = |(key, id): (Key, usize)| {
        let (window, pin) = totals[classes.root(id)];
        let exponent = match pin {
            Pin::Fixed => 0,
            Pin::Loose if window.floor <= 0 => window.ceiling.min(0),
            Pin::Loose | Pin::Free => window.ceiling.min(window.wanted.max(0)),
        };
        (key, (exponent.max(window.floor.min(0)), classes.members[id].window))
    };
    let linked = links.into_keys().map(String::from).collect();
    let values = ids.into_iter().map(choose).collect();
    Scales { values, linked, large_scores: Some(classes.large_scores), chip }
}

fn add_function(
    classes: &mut Classes,
    (graph, reasons): (&Graph, &[Option<Reason>]),
    links: &HashMap<&str, &str>,
    chip: Chip,
    ranges: &Ranges,
    weights: &mut WeightStatistics,
) {
    let keys = Ranges::keys(graph);
    let ids: Vec<Option<usize>> = keys.iter().map(|key| key.as_ref().map(|key| classes.id(key))).collect();
    let id = |value: Value| ids[value.index()].filter(|_| graph.ty(value).dtype.is_float());
    let range = |value: Value| keys[value.index()].as_ref().and_then(|key| ranges.get(key));

    for port in graph.inputs().iter().chain(graph.outputs()) {
        let Some(id) = id(port.value) else { continue };
        match links.get(port.name.as_str()) {
            Some(&leader) => {
                let link = classes.id(&Key::Port(leader.into()));
                classes.join(link, id);
            }
            None if reasons[port.value.index()].is_some() => {}
            None => classes.pin(id, Pin::Loose),
        }
        if let Some(range) = range(port.value) {
            classes.narrow(id, carried_window(range));
        }
    }
    for node in graph.nodes() {
        // The host takes any scale, and gives its results whichever suits their readers.
        if reasons[node.result().index()].is_some() {
            for (id, range) in node.results.iter().filter_map(|&result| id(result).zip(range(result))) {
                classes.narrow(id, window(range, FP16_MAX / HEADROOM, COMFORTABLE));
            }
            continue;
        }
        let call = graph.call(node);
        let (following, fixes_result): (Vec<Value>, bool) = match role(graph, node) {
            Role::Follows => (node.inputs().collect(), false),
            Role::Weighted { carrier, .. }
                if Rule::INT8_ACTIVATION_RANGE.check(graph, node, chip).is_some() =>
            {
                if let (Some(x), Some(range)) = (id(carrier), range(carrier)) {
                    let ceiling = exponent_within(range.peak, NARROW_LIMIT / HEADROOM);
                    classes.narrow(x, Window { ceiling, ..Window::ANY });
                }
                (Vec::new(), false)
            }
            Role::Weighted { .. } | Role::Square(_) => (Vec::new(), false),
            Role::Carries { carrier, other, .. } => {
                id(other).into_iter().for_each(|other| classes.pin(other, Pin::Loose));
                let sizes = range(carrier).zip(range(node.result()));
                let is_alike =
                    sizes.is_none_or(|(a, b)| (1.0 / ALIKE..ALIKE).contains(&(a.typical() / b.typical())));
                (is_alike.then_some(carrier).into_iter().collect(), false)
            }
            Role::Attention => {
                let mut length = |value: Value| match graph.constant(value) {
                    Some(rows) => weights.size(rows).peak * (rows.ty().width() as f32).sqrt(),
                    None => range(value).map_or(0.0, |range| range.length),
                };
                let longest_key = call.values("keys").iter().map(|&keys| length(keys)).fold(0.0, f32::max);
                let bound = f64::from(length(call.value("query")) * longest_key) * call.real("scale").abs();
                // Other inputs may double both the queries and the keys.
                if 4.0 * bound > f64::from(PLAIN_SCORES) {
                    classes.large_scores.extend(keys[node.result().index()].clone());
                }
                (call.values("values").to_vec(), false)
            }
            Role::Norm => {
                if let (Some(x), Some(range)) = (id(call.value("x")), range(call.value("x"))) {
                    let ceiling = exponent_within(norm_length(graph, node, range), FP16_MAX / HEADROOM);
                    classes.narrow(x, Window { ceiling, ..Window::ANY });
                }
                (Vec::new(), call.constant("gamma").is_none())
            }
            Role::Fixed => (Vec::new(), true),
        };
        if matches!(role(graph, node), Role::Attention | Role::Fixed) {
            let fixed = node.inputs().filter(|input| !following.contains(input));
            fixed.filter_map(id).for_each(|id| classes.pin(id, Pin::Fixed));
        }
        for (&result, result_id) in node.results.iter().filter_map(|result| Some((result, id(*result)?))) {
            following.iter().filter_map(|&input| id(input)).for_each(|input| classes.join(result_id, input));
            classes.pin(result_id, if fixes_result { Pin::Fixed } else { Pin::Free });
            if let Some(range) = range(result) {
                classes.narrow(result_id, result_window(graph, node, chip, range, weights));
            }
        }
    }
}

fn window(range: Range, limit: f32, target: f32) -> Window {
    Window {
        wanted: exponent_reaching(range.typical(), target),
        floor: exponent_reaching(range.typical(), SMALLEST_NORMAL),
        ceiling: exponent_within(range.peak, limit),
    }
}

/// For a value that is only passed on. It is not lowered to gain headroom, nor raised so as to lose it.
fn carried_window(range: Range) -> Window {
    let roomy = window(range, FP16_MAX / HEADROOM, COMFORTABLE);
    Window { ceiling: roomy.ceiling.max(exponent_within(range.peak, FP16_MAX + 1.0).min(0)), ..roomy }
}

fn result_window(
    graph: &Graph,
    node: &Node,
    chip: Chip,
    range: Range,
    weights: &mut WeightStatistics,
) -> Window {
    let Some(terms) = accumulated_terms(graph.call(node)) else {
        return match (node.op, node.op.schema().semantics) {
            _ if Rule::SLICE_WIDTH_OVERFLOW.check(graph, node, chip).is_some() => {
                window(range, NARROW_LIMIT / HEADROOM, COMFORTABLE)
            }
            (_, Semantics::Reshape(_) | Semantics::Windows(_)) | (Op::Transpose | Op::Concat, _) => {
                carried_window(range)
            }
            _ => window(range, FP16_MAX / HEADROOM, COMFORTABLE),
        };
    };
    let mut window = window(range, SUM_LIMIT / HEADROOM, SUM_NOISE * (terms as f32).sqrt() * ABOVE_NOISE);
    // A bound that holds for every input is worth keeping, unless it costs precision.
    if let Some(proven) = weights.bound_after_norm(graph, node).map(|bound| exponent_within(bound, SUM_LIMIT))
        && proven >= window.wanted.min(0)
    {
        window.ceiling = proven;
    }
    window
}

/// The largest length that a norm computes.
fn norm_length(graph: &Graph, node: &Node, range: Range) -> f32 {
    let call = graph.call(node);
    let (axes, x) = (call.axes().unwrap_or_default(), call.ty("x"));
    let count: usize = axes.iter().map(|&axis| x.shape[axis]).product();
    match axes.last() {
        Some(&last) if last + 1 == x.rank() => range.length * ((count / x.width()) as f32).sqrt(),
        _ => range.peak * (count as f32).sqrt(),
    }
}
