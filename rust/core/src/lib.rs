//! The core of kvconductor: which worker holds which prefix, on which tier.
//!
//! It knows no Python, no sockets and no clock. [`Fleet`] is the way in: bytes or events go in with the
//! time, and matches or bytes come out. `docs/architecture.md` has the layers and their invariants.

#![deny(unsafe_code)]

mod bits;
mod config;
mod error;
mod event;
mod fleet;
mod hash;
mod host;
mod index;
mod ledger;
mod lower_tier;
mod matches;
mod prefetch;
mod query;
pub mod routing;
mod tree;
pub mod wire;

pub use config::{Config, Time};
pub use error::Error;
pub use event::{Attention, Batch, FeedId, Medium, Remove, Skip, Store, Tier};
pub use fleet::{
    FeedStatus, Fleet, Mark, MemberId, MemberRole, MemberSpec, MemberStatus, ModelStatus, Notice, QueryStats,
    Reply, Stopwatch, seal,
};
pub use hash::{ContentHash, EngineHash, Shape};
pub use index::{Offload, Options};
pub use matches::{Match, Matches};
pub use query::{DEFAULT_TENANT, Media, Prompt, Query};
