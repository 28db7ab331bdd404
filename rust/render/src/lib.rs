//! From the body of an OpenAI-style request to the token ids that vLLM or SGLang will compute for it.
//!
//! A [`Request`] is parsed once, into the values that templates read. A `dialect` does to it what the
//! engine does, a `template` turns it into text, and the `tokenizer` turns the text into ids.
//! Whatever might come out differently in the engine is [`Error::Declined`], never guessed.

mod dialect;
mod dict;
mod draft;
mod error;
mod field;
mod json;
mod renderer;
mod request;
mod template;
mod tokenizer;

pub use dialect::{ContentFormat, Engine, Route};
pub use dict::Dict;
pub use error::{Error, Result};
pub use json::{MAX_BYTES, MAX_DEPTH, MAX_VALUES, number};
pub use minijinja::Value;
pub use renderer::{Options, Rendered, Renderer};
pub use request::Request;
pub use tokenizer::CacheStats;
