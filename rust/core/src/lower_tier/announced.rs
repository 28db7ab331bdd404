//! The cache groups that engines have written a block to a pool for. Pools without keys do not say.

use hashlink::LinkedHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::config::Time;
use crate::types::hash::EngineHash;

/// Oldest first. Only hybrid models have entries.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AnnouncedGroups(LinkedHashMap<EngineHash, (SmallVec<u8, 4>, Time)>);

impl AnnouncedGroups {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, hash: EngineHash, group: u8, now: Time) {
        let (mut groups, _) = self.0.remove(&hash).unwrap_or_default();
        if !groups.contains(&group) {
            groups.push(group);
        }
        self.0.insert(hash, (groups, now));
    }

    pub fn of(&self, hash: EngineHash) -> &[u8] {
        self.0.get(&hash).map_or(&[], |(groups, _)| groups)
    }

    pub fn forget(&mut self, hash: EngineHash) {
        self.0.remove(&hash);
    }

    pub fn oldest(&self) -> Option<Time> {
        self.0.front().map(|(_, &(_, at))| at)
    }

    pub fn drop_oldest(&mut self) {
        self.0.pop_front();
        if self.0.len() + 64 < self.0.capacity() / 4 {
            self.0.shrink_to_fit();
        }
    }
}
