//! What the tiers below the device need beside the tree: blocks that wait for their place, what an
//! engine's offload events reveal of its connector, and pools.

mod announced;
mod own_tiers;
mod pending;
mod pools;
mod waiting;

pub use self::announced::AnnouncedGroups;
pub use self::own_tiers::{Ending, MAX_FOREIGN_CHUNK, OwnTiers};
pub use self::pending::{Pending, Wait};
pub use self::pools::{Audience, Backend, Pools, Reach};
pub use self::waiting::{Claim, Edge, Orphan, Waiting};
