//! Asks for the memory that later work will need, one dependent step at a time. Changes nothing.

use super::table::spread;
use super::{LaneId, Position, Scope, Slot, Tree};
use crate::hash::EngineHash;
use crate::prefetch::prefetch;

/// Each stage reads what the one before asked for, so some other work should pass in between.
#[derive(Clone, Copy)]
pub enum Stage {
    Bucket,
    Lane,
    Run,
    Arrays,
}

impl Stage {
    /// The latest first, which is the order for a pipeline's nearest item to its farthest.
    pub const PIPELINE: [Self; 4] = [Self::Arrays, Self::Run, Self::Lane, Self::Bucket];
}

impl Tree {
    /// For looking up or entering these names.
    pub fn warm(&self, names: &[EngineHash]) {
        for name in names {
            self.names.warm(spread(name.0, Scope::SHARED.0));
        }
    }

    /// For work on the block of this name.
    pub fn warm_block(&self, name: EngineHash, stage: Stage) {
        let key = spread(name.0, Scope::SHARED.0);
        if let Stage::Bucket = stage {
            self.names.warm(key);
        } else if let Some(slot) = self.names.guess(key) {
            self.warm_lane(Slot(slot).lane(), stage);
        }
    }

    pub fn warm_lane(&self, id: LaneId, stage: Stage) {
        let lane = &self.lanes[id];
        match stage {
            Stage::Bucket => {}
            Stage::Lane => prefetch(lane),
            Stage::Run => {
                prefetch(&self.runs[lane.run]);
                prefetch(&lane.names[..]);
            }
            Stage::Arrays => {
                let run = &self.runs[lane.run];
                prefetch(&run.holds[..run.holds.len().min(8)]);
                prefetch(&run.contents[..run.contents.len().min(1)]);
                if run.parent != Position::ROOT {
                    prefetch(&self.runs[run.parent.run()]);
                }
            }
        }
    }
}
