//! Chooses the matrices that get int8 when int4 is asked for.

use anekit_base::Result;

use super::matrices::Matrix;

/// The shares of the weights that are spared, beside those that give an output.
const LEAST_SHARE: f64 = 0.08;
const MOST_SHARE: f64 = 0.4;
/// The KL divergence on a probe at which sparing stops. Unusual text loses about twice as much.
const AIM: f64 = 0.03;
/// Matrices are tried alone, or else in about this many groups.
pub const MOST_TRIALS: usize = 32;

/// One that gives an output gets no table, since nothing averages its errors out.
pub fn inner(matrices: &[Matrix]) -> Vec<usize> {
    let has_inner = matrices.iter().any(|matrix| !matrix.is_last);
    (0..matrices.len()).filter(|&index| !(has_inner && matrices[index].is_last)).collect()
}

fn count(matrices: &[Matrix], group: &[usize]) -> f64 {
    group.iter().map(|&index| matrices[index].count() as f64).sum()
}

/// Without measurements, each matrix is taken to add as much error as any other. The smallest cost the fewest bytes.
pub fn smallest(matrices: &[Matrix]) -> Vec<usize> {
    let mut spared = inner(matrices);
    spared.sort_by_key(|&index| matrices[index].count());
    let mut room = count(matrices, &spared) * LEAST_SHARE;
    spared.retain(|&index| {
        room -= matrices[index].count() as f64;
        room >= 0.0
    });
    spared
}

/// Those that lose most for their size. `divergence` is a model's when only the given matrices have tables.
pub fn most_sensitive(
    matrices: &[Matrix],
    divergence: impl Fn(&[usize]) -> Result<f64>,
) -> Result<Vec<usize>> {
    // A matrix is most like those with the same job in neighbouring layers.
    let job = |&index: &usize| matrices[index].layer.replace(|c: char| c.is_ascii_digit(), "");
    let mut all = inner(matrices);
    all.sort_by_cached_key(job);
    let jobs = Vec::from_iter(all.chunk_by(|a, b| job(a) == job(b)));
    let groups =
        jobs.iter().flat_map(|own| own.chunks(own.len().div_ceil((MOST_TRIALS / jobs.len()).max(1))));
    // What each matrix loses, which adds up, and that for each weight.
    let mut losses = Vec::new();
    for group in groups {
        let each = divergence(group)? / count(matrices, group);
        losses.extend(group.iter().map(|&index| (index, each * matrices[index].count() as f64, each)));
    }
    losses.sort_by(|a, b| b.2.total_cmp(&a.2));
    let (mut spared, mut share, total) = (Vec::new(), 0.0, count(matrices, &all));
    for (at, &(index, ..)) in losses.iter().enumerate() {
        let left: f64 = losses[at..].iter().map(|(_, loss, _)| loss).sum();
        let grown = share + matrices[index].count() as f64 / total;
        if grown <= if left <= AIM { LEAST_SHARE } else { MOST_SHARE } {
            share = grown;
            spared.push(index);
        }
    }
    Ok(spared)
}
