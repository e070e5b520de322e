//! Tokenizers, chat templates and sampling.
