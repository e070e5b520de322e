//! The anekit command.
