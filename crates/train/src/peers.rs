//! The processes that train one model together.

use anekit_base::Result;

pub trait Peers {
    fn rank(&self) -> usize;
    fn count(&self) -> usize;
    /// Replaces each value by its sum over all ranks.
    fn sum(&self, values: &mut [f32]) -> Result<()>;
    fn max(&self, values: &mut [f32]) -> Result<()>;
}

pub struct Alone;

impl Peers for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn count(&self) -> usize {
        1
    }

    fn sum(&self, _: &mut [f32]) -> Result<()> {
        Ok(())
    }

    fn max(&self, _: &mut [f32]) -> Result<()> {
        Ok(())
    }
}
