//! Events, as ZMQ streams carry them and as `POST /events` takes them.

mod engine_hashes;
mod fields;
mod posted;
mod stream;

pub use self::posted::PostedBatch;
pub use self::stream::BatchDecoder;
