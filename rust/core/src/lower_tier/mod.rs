//! What the tiers below the device need beside the tree: blocks that wait for their place, and pools.

mod pending;
mod pools;
mod waiting;

pub use self::pending::Pending;
pub use self::pools::{Audience, Backend, Pools, Reach};
pub use self::waiting::{Claim, Edge, Orphan, Waiting};
