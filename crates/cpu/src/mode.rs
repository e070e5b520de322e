//! The two kinds of arithmetic.

use anekit_compiler::{Chip, Rule};
use anekit_kernels::Arithmetic;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// fp32 throughout, with no rounding between ops.
    Float,
    /// fp16 between ops, the 16.16 accumulator, and one chip's measured faults.
    Chip(Quirks),
}

/// Behaviour that differs between chips. The compiler's chip table says which has what.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quirks {
    /// A slice that starts inside the last axis turns magnitudes above 4094 into infinity.
    pub slice_overflows: bool,
    /// So does a product with int8 weights.
    pub int8_product_overflows: bool,
    /// Multiplying the result of `floor`, `ceil` or `round` by a scalar does nothing.
    pub rounding_drops_scale: bool,
    /// `reduce_sum` rounds ties to even.
    pub sum_ties_to_even: bool,
    /// `scaled_dot_product_attention` ignores its mask.
    pub ignores_attention_mask: bool,
}

impl Mode {
    /// A chip's arithmetic, or fp32 without one.
    pub fn of(chip: Option<Chip>) -> Self {
        let Some(chip) = chip else { return Self::Float };
        Self::Chip(Quirks {
            slice_overflows: Rule::SLICE_WIDTH_OVERFLOW.applies_to(chip),
            int8_product_overflows: Rule::INT8_ACTIVATION_RANGE.applies_to(chip),
            rounding_drops_scale: Rule::ROUND_SCALE_DROPPED.applies_to(chip),
            ignores_attention_mask: Rule::SDPA_MASK.applies_to(chip),
            sum_ties_to_even: chip.generation() == 1,
        })
    }

    pub(crate) fn arithmetic(self) -> Arithmetic {
        match self {
            Self::Float => Arithmetic::Float,
            Self::Chip(_) => Arithmetic::Chip,
        }
    }

    pub(crate) fn quirks(self) -> Quirks {
        match self {
            Self::Float => Quirks::default(),
            Self::Chip(quirks) => quirks,
        }
    }
}
