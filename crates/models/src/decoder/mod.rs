//! Decoders as a family of static functions, and the host code that drives them.
//!
//! The layers are divided into stages, one program each. Every stage exists in two widths (a chunk
//! of the prompt, or one token) for each context bucket. A stage reads its keys and values from
//! device buffers and gives back only the new rows, which the host appends.

mod functions;
mod kv_cache;
mod runner;
mod spec;
#[cfg(test)]
mod tests;

pub use functions::{functions, links};
pub use runner::{Costs, Decoder};
pub use spec::Spec;

/// The names of the functions' ports.
mod port {
    pub const HIDDEN: &str = "hidden";
    pub const NEXT_HIDDEN: &str = "next_hidden";
    pub const COS: &str = "rotary_cos";
    pub const SIN: &str = "rotary_sin";
    pub const MASK: &str = "mask";
    /// Keys, then values.
    pub const CACHED: [&str; 2] = ["keys", "values"];
    pub const NEW: [&str; 2] = ["new_keys", "new_values"];
    pub const LOGITS: &str = "logits";
}
