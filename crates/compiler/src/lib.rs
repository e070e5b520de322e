//! Lowers MIL graphs to plans for the Neural Engine.
