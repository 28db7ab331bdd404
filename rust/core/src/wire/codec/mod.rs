//! Readers of MessagePack and JSON, made for long arrays of token ids.

pub mod json_ints;
mod masks;
pub mod msgpack;
