//! Asks for the memory that later work will need, one dependent step at a time. Changes nothing.

use super::table::Key;
use super::{LaneId, Position, Scope, Slot, Tree};
use crate::prefetch::prefetch;
use crate::types::hash::EngineHash;

/// Each stage reads what the one before asked for, so some other work should pass in between.
#[derive(Clone, Copy)]
pub enum Stage {
    Bucket,
    Entry,
    Lane,
    Run,
    Arrays,
}

impl Stage {
    /// The latest first, which is the order for a pipeline's nearest item to its farthest.
    pub const PIPELINE: [Self; 5] = [Self::Arrays, Self::Run, Self::Lane, Self::Entry, Self::Bucket];
}

impl Tree {
    /// For entering this hash.
    #[inline]
    pub fn prefetch_new(&self, hash: EngineHash, stage: Stage) {
        let key = Key::new(hash.0, Scope::SHARED.0);
        match stage {
            Stage::Lane => self.slots.prefetch(key),
            Stage::Arrays => self.slots.prefetch_entry(key, true),
            _ => {}
        }
    }

    /// For work on the block of this hash.
    #[inline]
    pub fn prefetch_block(&self, hash: EngineHash, stage: Stage) {
        let key = Key::new(hash.0, Scope::SHARED.0);
        match stage {
            Stage::Bucket => self.slots.prefetch(key),
            Stage::Entry => self.slots.prefetch_entry(key, false),
            _ => self
                .slots
                .guess(key)
                .into_iter()
                .for_each(|slot| self.prefetch_lane(Slot(slot).lane(), stage)),
        }
    }

    pub fn prefetch_lane(&self, id: LaneId, stage: Stage) {
        let lane = &self.lanes[id];
        match stage {
            Stage::Bucket | Stage::Entry => {}
            Stage::Lane => prefetch(lane),
            Stage::Run => {
                prefetch(&self.runs[lane.run]);
                prefetch(&lane.hashes[..]);
                prefetch(&self.lanes[lane.above]);
            }
            Stage::Arrays => {
                let run = &self.runs[lane.run];
                prefetch(&run.holds[..run.holds.len().min(8)]);
                prefetch(&run.contents[..run.contents.len().min(1)]);
                if run.parent != Position::ROOT {
                    prefetch(&self.runs[run.parent.run()]);
                    prefetch(&self.lanes[lane.above].hashes[..]);
                }
            }
        }
    }
}
