//! The MIL graph: types, ops, builder and verifier.
