//! From text to tokens and back: tokenizers, chat templates, streaming and sampling, each behaving
//! as it does in `transformers`.

mod bytes;
mod chat;
mod defaults;
mod framing;
mod long_text;
mod replies;
mod sampling;
mod settings;
mod stop;
mod stream;
mod tojson;
mod tokenizer;

pub use chat::Message;
pub use defaults::GenerationDefaults;
pub use framing::{Framed, Framer};
pub use sampling::{Sampler, Sampling};
pub use stop::StopFilter;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
