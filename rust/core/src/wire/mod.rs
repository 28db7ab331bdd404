//! Bytes to events and queries, and matches to bytes.

mod fields;
mod json_ints;
mod masks;
mod msgpack;
mod names;
mod posted;
mod reply;
mod request;
mod stream;

pub use self::posted::PostedBatch;
pub use self::reply::{Format, decode_matches, encode_error, encode_matches};
pub use self::request::{Request, RequestDecoder};
pub use self::stream::BatchDecoder;
