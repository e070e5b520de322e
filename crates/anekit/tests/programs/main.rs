//! MIL programs from text to numbers, through the compiler, the runtime and the executor.

mod corpus;
mod folders;
mod known_faults;
mod lowering;
mod ops;
mod probes;
mod queue;
mod random;
mod scaling;
mod seeded;
mod support;
mod threads;
