//! Executes MIL graphs in fp32 or in the Neural Engine's arithmetic.
