//! The values that pass between the decoders, the index and the router.

pub mod event;
pub mod hash;
pub mod host;
pub mod matches;
pub mod query;
