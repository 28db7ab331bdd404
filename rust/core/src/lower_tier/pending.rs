//! Pool blocks that wait for an engine to say what they are.

use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::Entry;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::config::Time;
use crate::tree::Owner;
use crate::types::event::Tier;
use crate::types::hash::EngineHash;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Wait {
    pub pool: Owner,
    pub tier: Tier,
    #[serde(default)]
    pub group: Option<u8>,
    pub since: Time,
}

type Waits = SmallVec<Wait, 1>;

/// Oldest first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Pending(LinkedHashMap<EngineHash, Waits>);

impl Pending {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.0.values().flatten()
    }

    /// A repeat starts the wait anew.
    pub fn add(&mut self, hash: EngineHash, new: Wait) {
        let mut waits = self.0.remove(&hash).unwrap_or_default();
        waits.retain(|wait| (wait.pool, wait.tier, wait.group) != (new.pool, new.tier, new.group));
        waits.push(new);
        self.0.insert(hash, waits);
    }

    /// Returns whether the block was waiting.
    pub fn remove(&mut self, hash: EngineHash, chosen: impl Fn(&Wait) -> bool) -> bool {
        let Entry::Occupied(mut entry) = self.0.entry(hash) else { return false };
        let before = entry.get().len();
        entry.get_mut().retain(|wait| !chosen(wait));
        let after = entry.get().len();
        if after == 0 {
            entry.remove();
        }
        after < before
    }

    pub fn take(&mut self, hash: EngineHash) -> Waits {
        self.0.remove(&hash).unwrap_or_default()
    }

    pub fn drop_where(&mut self, chosen: impl Fn(&Wait) -> bool) {
        self.0.retain(|_, waits| {
            waits.retain(|wait| !chosen(wait));
            !waits.is_empty()
        });
    }

    /// When the hash that has been quiet for longest was last stored.
    pub fn oldest(&self) -> Option<Time> {
        self.0.front().map(|(_, waits)| waits.last().map_or(0, |wait| wait.since))
    }

    pub fn drop_oldest(&mut self) {
        self.0.pop_front();
        if self.0.len() + 64 < self.0.capacity() / 4 {
            self.0.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_waits_by_itself_and_a_repeat_starts_anew() {
        let wait =
            |group, since| Wait { pool: Owner::new(true, 0), tier: Tier::Cpu, group: Some(group), since };
        let mut pending = Pending::default();
        pending.add(EngineHash(1), wait(0, 10));
        pending.add(EngineHash(2), wait(0, 20));
        pending.add(EngineHash(1), wait(1, 30));
        pending.add(EngineHash(1), wait(0, 40));
        assert_eq!((pending.oldest(), pending.waits().count()), (Some(20), 3));

        assert!(pending.remove(EngineHash(1), |wait| wait.group == Some(1)));
        assert_eq!(pending.take(EngineHash(1)).iter().map(|wait| wait.since).collect::<Vec<_>>(), [40]);
    }
}
