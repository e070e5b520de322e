use half::f16;

use super::Table;
use crate::testing::pools;
use crate::{Arithmetic, Layout, Unary, View, unary};

fn all_of_fp16() -> Vec<f32> {
    (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).filter(|x| !x.is_nan()).collect()
}

#[test]
fn every_instruction_set_gives_the_bits_of_the_definition() {
    use Table::*;
    let xs = all_of_fp16();
    for table in [Cos, Erf, Exp, Exp2, Gelu, Inverse, Log, Rsqrt, Sigmoid, Silu, Sin, Sqrt, Tanh] {
        for pool in &mut pools() {
            let (mut out, layout) = (vec![0.0; xs.len()], Layout::dense(&[xs.len()]));
            unary(pool, Arithmetic::Chip, Unary::Table(table), View::new(&xs[..], &layout), &mut out);
            for (&x, found) in xs.iter().zip(out) {
                assert_eq!(found.to_bits(), table.at(x).to_bits(), "{table:?} at {x} is {found}");
            }
        }
    }
}
