use half::{bf16, f16};

use super::*;
use crate::testing::{assert_close, halves, pools};
use crate::{Format, Layout};

const SHAPES: [[usize; 4]; 9] = [
    [2, 3, 300, 64],
    [1, 1, 1, 1],
    [1, 1, 576, 70],
    [3, 3, 64, 37],
    [2, 2, 45, 9],
    [1, 23, 200, 150],
    [2, 7, 3, 33],
    [1, 131, 80, 32],
    [1, 5, 801, 67],
];

/// Large enough for a thread to read its columns from several stretches in turns, with some left over.
const IN_STRETCHES: [usize; 4] = [1, 2, 520, 803];

/// Multiplies with the operands in each orientation, at an odd address.
fn products(
    arithmetic: Arithmetic,
    [batch, m, k, n]: [usize; 4],
    x: &[f32],
    w: &[f32],
    format: Format,
) -> Vec<Vec<f32>> {
    let encode = |value: f32| match format {
        Format::F32 => value.to_le_bytes().to_vec(),
        Format::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        Format::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
    };
    let (left, by_column) = (Layout::dense(&[batch, m, k]), Layout::dense(&[batch, n, k]).transposed());
    let by_row: Vec<f32> = (0..w.len()).map(|position| View::new(w, &by_column).get(position)).collect();
    let mut results = Vec::new();
    let turned = Layout::dense(&[batch, k, m]).transposed();
    let x_turned: Vec<f32> =
        (0..x.len()).map(|at| View::new(x, &left.clone().transposed()).get(at)).collect();
    let (x, x_turned, dense) =
        (View::new(x, &left), View::new(&x_turned[..], &turned), Layout::dense(&[batch, k, n]));
    for (x, values, layout) in [(x, w, &by_column), (x, &by_row, &dense), (x_turned, &by_row, &dense)] {
        let bytes: Vec<u8> = [0].into_iter().chain(values.iter().flat_map(|&value| encode(value))).collect();
        for pool in &mut pools() {
            let mut out = vec![f32::NAN; batch * m * n];
            let right = View::new(Elements { format, bytes: &bytes[1..] }, layout);
            matmul(pool, arithmetic, [x, right], Epilogue::default(), &mut out);
            results.push(out);
        }
    }
    results
}

/// For each element of the result, its row of `x` and its column of `w`.
fn terms<'a>(
    [batch, m, k, n]: [usize; 4],
    x: &'a [f32],
    w: &'a [f32],
) -> impl Iterator<Item = Vec<(f32, f32)>> + 'a {
    (0..batch * m * n).map(move |at| {
        let (row, column) = (&x[at / n * k..][..k], &w[(at / (m * n) * n + at % n) * k..][..k]);
        row.iter().copied().zip(column.iter().copied()).collect()
    })
}

fn assert_matches_definition(shape: [usize; 4], x: &[f32], w: &[f32]) -> Vec<f32> {
    let expected: Vec<f32> = terms(shape, x, w).map(mac::dot).collect();
    let formats = [Format::F16, Format::F32].into_iter();
    for found in formats.flat_map(|format| products(Arithmetic::Chip, shape, x, w, format)) {
        let wrong = found.iter().zip(&expected).position(|(a, b)| a.to_bits() != b.to_bits());
        assert_eq!(wrong.map(|at| (at, found[at], expected[at])), None, "{shape:?}");
    }
    expected
}

#[test]
fn chip_products_have_the_bits_of_the_scalar_definition() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut overflows = 0;
    // From all dropped, through ties and both forms, to overflow.
    for (x_exponent, w_exponent, spread) in [
        (-8, -6, 3),
        (-12, 2, 12),
        (3, -13, 6),
        (0, 0, 2),
        (2, 2, 14),
        (5, 3, 4),
        (8, 5, 20),
        (8, 6, 2),
        (15, 1, 3),
    ] {
        for shape @ [batch, m, k, n] in SHAPES {
            let x = halves(&mut random, batch * m * k, x_exponent, spread);
            let w = halves(&mut random, batch * n * k, w_exponent, spread);
            overflows +=
                assert_matches_definition(shape, &x, &w).iter().filter(|sum| sum.is_infinite()).count();
        }
    }
    assert!(overflows > 1000);
}

#[test]
fn a_sum_that_leaves_the_fast_form_and_returns_is_still_exact() {
    let step = 2f32.powi(-16);
    for large in [-224.0, 224.0, -160.0, 96.0, -64.0, 48.0, -32.0, 31.0] {
        for small in [-2.0, -1.0, 0.0, 1.0, 2.0] {
            let (mut x, mut w) = ([0.0; 128], [1.0; 128]);
            (x[0], x[32], x[64], x[96]) = (small * step, large, -large / 2.0, 5.0 * step);
            (w[64], w[96]) = (2.0, 0.5);
            assert_matches_definition([1, 1, 128, 1], &x, &w);
        }
    }
}

#[test]
fn columns_that_are_read_in_turns_keep_their_places_when_some_overflow() {
    let (mut random, [_, m, k, n]) = (fastrand::Rng::with_seed(7), IN_STRETCHES);
    let (x, w) = (halves(&mut random, m * k, 8, 2), halves(&mut random, n * k, 6, 2));
    let sums = assert_matches_definition(IN_STRETCHES, &x, &w);
    assert!(sums.iter().any(|sum| sum.is_infinite()) && sums.iter().any(|sum| sum.is_finite()));
}

#[test]
fn chip_products_treat_infinity_nan_and_blocks_of_zeros_as_the_definition_does() {
    let mut random = fastrand::Rng::with_seed(2);
    for shape @ [batch, m, k, n] in SHAPES.into_iter().chain([IN_STRETCHES]) {
        let (mut x, mut w) =
            (halves(&mut random, batch * m * k, 0, 4), halves(&mut random, batch * n * k, 0, 4));
        x.chunks_mut(k).for_each(|row| row[k / 2..].fill(0.0));
        w[..n / 2 * k].fill(0.0);
        for special in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -f32::NAN] {
            x[random.usize(..batch * m * k)] = special;
            w[random.usize(..batch * n * k)] = special;
        }
        assert_matches_definition(shape, &x, &w);
    }
}

#[test]
fn float_products_match_f64_in_every_format() {
    let mut random = fastrand::Rng::with_seed(3);
    for shape @ [batch, m, k, n] in SHAPES.into_iter().chain([IN_STRETCHES]) {
        let x: Vec<f32> = (0..batch * m * k).map(|_| random.f32() - 0.5).collect();
        let w: Vec<f32> = (0..batch * n * k).map(|_| random.i32(-100..100) as f32 / 64.0).collect();
        let dot =
            |terms: Vec<(f32, f32)>| terms.iter().map(|&(x, w)| f64::from(x) * f64::from(w)).sum::<f64>();
        let expected: Vec<f64> = terms(shape, &x, &w).map(dot).collect();
        for format in [Format::F32, Format::F16, Format::Bf16] {
            for found in products(Arithmetic::Float, shape, &x, &w, format) {
                assert_close(&found, expected.iter().copied(), 2e-5);
            }
        }
    }
}

#[test]
fn compressed_weights_give_what_their_expansion_does() {
    let mut random = fastrand::Rng::with_seed(4);
    // From dropped products, through both forms, to overflow.
    for (x_exponent, w_exponent) in [(-8, -6), (0, -2), (4, 3), (8, 6)] {
        for shape @ [_, m, k, n] in [[1, 1, 576, 70], [1, 3, 46, 9], [1, 23, 200, 50], [1, 7, 2, 33]] {
            let (x, layout) = (halves(&mut random, m * k, x_exponent, 4), Layout::dense(&[m, k]));
            let (scales, table) =
                (halves(&mut random, n, w_exponent - 7, 2), halves(&mut random, 16, w_exponent, 3));
            let planes =
                [0, 1].map(|plane| std::array::from_fn(|at| f16::from_f32(table[at]).to_le_bytes()[plane]));
            let codes: Vec<u8> = (0..n * k).map(|_| random.u8(..)).collect();
            let scaled = (0..n * k).map(|at| f32::from(codes[at] as i8) * scales[at / k]).collect();
            let looked_up =
                (0..n * k).map(|at| table[usize::from(codes[at / 2] >> (at % 2 * 4) & 15)]).collect();
            let forms: [(_, _, Vec<f32>); 2] = [
                (&codes[..], Codec::Scales(&scales), scaled),
                (&codes[..n * k / 2], Codec::Table(&planes), looked_up),
            ];
            for (codes, codec, exact) in forms {
                let rounded: Vec<f32> = exact.iter().map(|&weight| f16::from_f32(weight).into()).collect();
                let on_chip: Vec<u32> =
                    terms(shape, &x, &rounded).map(|terms| mac::dot(terms).to_bits()).collect();
                let size = f64::from(x_exponent + w_exponent).exp2();
                let dot =
                    |terms: Vec<(f32, f32)>| terms.iter().map(|&(x, w)| f64::from(x * w) / size).sum::<f64>();
                for pool in &mut pools() {
                    let (weights, mut out) = (Compressed { codes, depth: k, codec }, vec![f32::NAN; m * n]);
                    matmul_compressed(
                        pool,
                        Arithmetic::Chip,
                        (View::new(&x[..], &layout), weights),
                        Epilogue::default(),
                        &mut out,
                    );
                    assert!(out.iter().map(|sum| sum.to_bits()).eq(on_chip.iter().copied()), "{shape:?}");
                    matmul_compressed(
                        pool,
                        Arithmetic::Float,
                        (View::new(&x[..], &layout), weights),
                        Epilogue::default(),
                        &mut out,
                    );
                    out.iter_mut().for_each(|sum| *sum /= size as f32);
                    assert_close(&out, terms(shape, &x, &exact).map(dot), 2e-5);
                }
            }
        }
    }
}

#[test]
fn a_long_product_in_small_tasks_has_the_bits_of_one_thread() {
    let (mut random, [m, k, n]) = (fastrand::Rng::with_seed(5), [45, 700, 1000]);
    let (x, w) = (halves(&mut random, m * k, 0, 4), halves(&mut random, n * k, 0, 4));
    let (codes, scales): (Vec<u8>, _) =
        ((0..n * k).map(|_| random.u8(..)).collect(), halves(&mut random, n, -7, 2));
    let layouts = [Layout::dense(&[m, k]), Layout::dense(&[k, n]), Layout::dense(&[n, k]).transposed()];
    let (x, compressed) = (
        View::new(&x[..], &layouts[0]),
        Compressed { codes: &codes, depth: k, codec: Codec::Scales(&scales) },
    );
    for arithmetic in [Arithmetic::Float, Arithmetic::Chip] {
        let bits = |threads: usize| {
            let (pool, mut outs) = (&mut Pool::new(threads), [(); 3].map(|()| vec![f32::NAN; m * n]));
            for (layout, out) in layouts[1..].iter().zip(&mut outs) {
                matmul(pool, arithmetic, [x, View::new(&w[..], layout)], Epilogue::default(), out);
            }
            matmul_compressed(pool, arithmetic, (x, compressed), Epilogue::default(), &mut outs[2]);
            outs.concat().into_iter().map(f32::to_bits).collect::<Vec<_>>()
        };
        for threads in [2, 3] {
            assert!(Shares::new(arithmetic, 1, [m, k, n], threads).count() > threads);
            assert!(bits(threads) == bits(1), "{threads} threads");
        }
    }
}

#[test]
fn tasks_cover_each_element_once() {
    for (size @ [m, _, n], batches) in
        [([256, 576, 576], 1), ([500, 900, 530], 3), ([40, 4000, 1281], 2), ([1, 576, 999], 1)]
    {
        for threads in 1..=6 {
            let (shares, mut counts) =
                (Shares::new(Arithmetic::Float, batches, size, threads), vec![0; batches * m * n]);
            for Share { batch, rows, columns, following } in (0..shares.count()).map(|task| shares.of(task)) {
                assert!(columns.end + following <= n);
                for row in rows {
                    counts[(batch * m + row) * n..][columns.clone()].iter_mut().for_each(|count| *count += 1);
                }
            }
            assert!(counts.iter().all(|&count| count == 1), "{size:?} on {threads} threads");
        }
    }
}
