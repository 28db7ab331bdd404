//! The requests and replies of the query routes.

mod reply;
mod request;

pub use self::reply::{Format, decode_matches, encode_error, encode_matches};
pub use self::request::{Request, RequestDecoder};
