//! The core of kvconductor: which worker holds which prefix, on which tier.
//!
//! It knows no Python, no sockets and no clock. [`Index`] is the way in: bytes or events go in with the
//! time, and matches or bytes come out. `docs/architecture.md` has the layers and their invariants.

#![deny(unsafe_code)]

mod bits;
mod config;
mod error;
mod index;
mod ledger;
mod lower_tier;
mod model;
mod prefetch;
pub mod routing;
mod tree;
mod types;
pub mod wire;

pub use config::{Config, Time};
pub use error::Error;
pub use index::{
    Index, Mark, MemberId, MemberRole, MemberSpec, MemberStatus, ModelStatus, Notice, QueryStats, Reply,
    Restored, Stopwatch, StreamStatus, seal,
};
pub use model::{Offload, Options};
pub use types::event::{Attention, Batch, Medium, Remove, Skip, Store, StreamId, TIER_NAMES, Tier};
pub use types::hash::{ContentHash, EngineHash, Shape};
pub use types::matches::{Match, Matches};
pub use types::query::{DEFAULT_TENANT, Media, Prompt, Query};
