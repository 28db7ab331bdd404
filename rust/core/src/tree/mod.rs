//! The radix tree of one model: every block that anyone holds, under every engine hash that it has.
//!
//! A *run* is up to 64 consecutive blocks, and a branch may leave any of them, so runs never split. A
//! *lane* is a chain of engine hashes beside a run, shared by all who agree on them. A *hold* is the mask
//! of a lane's blocks that one holder has. Between calls:
//!
//! - an engine hash is *listed*, which means in the table, exactly while some hold covers it;
//! - a lane exists while one of its hashes is listed;
//! - a run ends at its last block that is held or has a branch, and is gone if it has none.

mod arena;
mod holds;
mod ids;
mod lanes;
mod prefetch;
mod runs;
mod shard;
mod snapshot;
mod table;

use hashbrown::HashMap;

pub use self::holds::{Hold, owned_by};
pub use self::ids::{Holder, LaneId, Owner, Position, RunId, Scope, Slot, Span};
pub use self::lanes::Clash;
pub use self::prefetch::Stage;
use self::{arena::Arena, lanes::Lane, runs::Run, table::Table};
use crate::types::hash::EngineHash;

#[derive(Default)]
pub struct Tree {
    runs: Arena<Run>,
    lanes: Arena<Lane>,
    /// (parent position, first content hash) to run.
    branches: Table,
    /// (engine hash, scope) to slot.
    slots: Table,
    /// The engine hashes that workers gave to different blocks, and how many private lanes have each.
    contested: HashMap<EngineHash, u32>,
}

impl Tree {
    pub fn sizes(&self) -> [(&'static str, usize); 5] {
        [
            ("runs", self.runs.len()),
            ("lanes", self.lanes.len()),
            ("branches", self.branches.len()),
            ("names", self.slots.len()),
            ("contested", self.contested.len()),
        ]
    }
}

/// Appends with little slack: most of the index's memory is in these vectors.
fn extend<T: Copy>(items: &mut Vec<T>, more: &[T]) {
    items.reserve_exact((items.len() + more.len()).next_multiple_of(8) - items.len());
    items.extend_from_slice(more);
}

fn truncate<T>(items: &mut Vec<T>, len: usize) {
    items.truncate(len);
    if items.len() + 8 <= items.capacity() / 2 {
        items.shrink_to_fit();
    }
}

fn common_prefix<T: PartialEq>(left: &[T], right: &[T]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}
