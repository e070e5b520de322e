use super::*;
use crate::Layout;
use crate::testing::{assert_close, pools};

const HEADS: usize = 6;
const KEY_HEADS: usize = 2;
const WIDTH: usize = 24;

/// Compares with the definition in f64, for a batch of two whose keys come in parts of these lengths.
fn check(queries: usize, lens: &[usize], mask: impl Fn(usize, usize) -> f32) {
    let (mut random, keys) = (fastrand::Rng::with_seed(7), lens.iter().sum::<usize>());
    let layouts =
        [[2, HEADS, queries, WIDTH], [2, KEY_HEADS, keys, WIDTH]].map(|shape| Layout::dense(&shape));
    let [q, k, v] =
        [0, 1, 1].map(|at| (0..layouts[at].count()).map(|_| 4.0 * random.f32() - 2.0).collect::<Vec<_>>());
    let masks: Vec<f32> = (0..queries * keys).map(|at| mask(at / keys, at % keys)).collect();

    let mut expected = Vec::new();
    for at in 0..2 * queries * HEADS {
        let (query, head) = (at / HEADS % queries, at / HEADS / queries * HEADS + at % HEADS);
        let row = |key: usize| (head / (HEADS / KEY_HEADS) * keys + key) * WIDTH;
        let score = |key: usize| {
            let terms = q[(head * queries + query) * WIDTH..][..WIDTH].iter().zip(&k[row(key)..]);
            terms.map(|(&q, &k)| 0.5 * f64::from(q * k)).sum::<f64>() + f64::from(mask(query, key))
        };
        let top = (0..keys).map(score).fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<f64> =
            (0..keys).map(score).map(|x| if x == top { 1.0 } else { (x - top).exp() }).collect();
        let mean = |column| (0..keys).map(|key| weights[key] * f64::from(v[row(key) + column])).sum::<f64>();
        expected.extend((0..WIDTH).map(|column| mean(column) / weights.iter().sum::<f64>()));
    }

    let cut = |(index, &len): (usize, &usize)| {
        let start = lens[..index].iter().sum();
        let mask = Layout::dense(&[queries, keys]).sliced(1, start, 1, len);
        let mask = Layout { offset: mask.offset, ..mask.broadcast(&[2, HEADS, queries, len]) };
        [layouts[1].clone().sliced(2, start, 1, len), mask]
    };
    let cuts: Vec<[Layout; 2]> = lens.iter().enumerate().map(cut).collect();
    let parts: Vec<AttentionPart<'_>> = cuts
        .iter()
        .map(|[rows, mask]| AttentionPart {
            keys: View::new(&k[..], rows),
            values: View::new(&v[..], rows),
            mask: View::new(&masks[..], mask),
        })
        .collect();
    for pool in &mut pools() {
        let mut out = vec![f32::NAN; q.len()];
        attention(pool, View::new(&q[..], &layouts[0]), &parts, 0.5, &mut out);
        assert_close(&out, expected.iter().copied(), 1e-5);
    }
}

fn shown_if(is_seen: bool) -> f32 {
    if is_seen { 0.0 } else { f32::NEG_INFINITY }
}

#[test]
fn one_query_sees_a_cache_of_any_fill_or_window() {
    for seen in [0..0, 0..1, 0..63, 0..64, 0..290, 250..400, 0..1100, 2000..2100, 0..2100] {
        check(1, &[1100, 1000, 1], |_, key| shown_if(seen.contains(&key) || key == 2100));
    }
}

#[test]
fn causal_and_packed_masks_give_the_definition() {
    check(70, &[90, 70], |query, key| shown_if(key < 33 || (90..=90 + query).contains(&key)));
    check(3, &[40, 3], |query, key| shown_if((40..=40 + query).contains(&key)));
    check(100, &[100], |query, key| shown_if([2, 75].map(|end| query < end) == [2, 75].map(|end| key < end)));
}

#[test]
fn hidden_keys_count_only_for_a_query_that_sees_none() {
    for queries in [1, 5] {
        check(queries, &[150, 21], |_, _| f32::NEG_INFINITY);
        check(queries, &[150, 21], |_, key| if key % 3 == 0 { f32::MIN } else { f32::NEG_INFINITY });
    }
}
