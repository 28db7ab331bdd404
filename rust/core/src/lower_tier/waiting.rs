//! One worker's blocks whose place is not known yet.

use hashbrown::HashMap;
use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::Entry;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::config::{Config, Time};
use crate::ledger::Location;
use crate::types::event::StreamId;
use crate::types::hash::{ContentHash, EngineHash};

/// What a store says of its blocks.
#[derive(Clone, Copy, Debug)]
pub enum Claim {
    /// `counted` makes it one more physical copy; otherwise the block is just known to be there.
    Cached { location: Location, counted: bool },
    /// Written to a pool, whose own event must confirm that.
    Announced,
    /// Only what the blocks are, and not that anyone has them.
    Described,
}

/// A continuation: the block with this content that follows this parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edge {
    pub parent: EngineHash,
    pub content: ContentHash,
    /// A device store gave it, so no lower tier may overrule it.
    pub firm: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Orphan {
    /// None if the block waits for another event to place its hash.
    pub edge: Option<Edge>,
    /// With the number of copies.
    #[serde(rename = "shelves")]
    pub locations: SmallVec<(Location, u32), 1>,
    announced: Option<Time>,
    evicted: Option<Time>,
    since: Time,
}

impl Orphan {
    pub fn is_announced(&self, now: Time, config: &Config) -> bool {
        self.announced.is_some_and(|at| now.saturating_sub(at) < config.offload_ttl)
    }

    pub fn is_alive(&self, now: Time, config: &Config) -> bool {
        let is_recent = |at| self.edge.is_some() && now.saturating_sub(at) < config.content_ttl;
        !self.locations.is_empty() || self.is_announced(now, config) || self.evicted.is_some_and(is_recent)
    }

    pub fn claim(&mut self, claim: Claim, now: Time) {
        match claim {
            Claim::Announced => self.announced = Some(now),
            Claim::Described => self.remember(now),
            Claim::Cached { location, counted } => {
                match self.locations.iter_mut().find(|(held, _)| *held == location) {
                    Some((_, copies)) => *copies = copies.saturating_add(counted.into()),
                    None => self.locations.push((location, 1)),
                }
            }
        }
    }

    /// Keeps the block's edge known for a while, whatever else becomes of it.
    pub fn remember(&mut self, now: Time) {
        self.evicted = Some(now);
    }
}

/// Stored as its orphans, oldest first.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<(EngineHash, Orphan)>", into = "Vec<(EngineHash, Orphan)>")]
pub struct Waiting {
    orphans: LinkedHashMap<EngineHash, Orphan>,
    children: HashMap<EngineHash, SmallVec<EngineHash, 2>>,
}

impl Waiting {
    pub fn len(&self) -> usize {
        self.orphans.len()
    }

    pub fn is_empty(&self) -> bool {
        self.orphans.is_empty()
    }

    pub fn awaited_parents(&self) -> usize {
        self.children.len()
    }

    pub fn get(&self, hash: EngineHash) -> Option<&Orphan> {
        self.orphans.get(&hash)
    }

    pub fn edge(&self, hash: EngineHash) -> Option<Edge> {
        self.orphans.get(&hash)?.edge
    }

    /// The orphan of this hash, which takes `edge` unless it has one that stands.
    pub fn entry(&mut self, hash: EngineHash, edge: Option<Edge>, now: Time) -> &mut Orphan {
        let old = self.edge(hash);
        let new = edge.filter(|edge| edge.firm || old.is_none()).or(old);
        if old.map(|edge| edge.parent) != new.map(|edge| edge.parent) {
            self.unlink(hash, old);
            if let Some(edge) = new {
                self.children.entry(edge.parent).or_default().push(hash);
            }
        }
        let orphan = match self.orphans.entry(hash) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Orphan { since: now, ..Orphan::default() }),
        };
        orphan.edge = new;
        orphan
    }

    /// Whether a chain of `hashes` after `parent` would make a waiting block its own ancestor.
    pub fn closes_cycle(&self, parent: EngineHash, hashes: &[EngineHash]) -> bool {
        let parents = std::iter::once(&parent).chain(hashes);
        let is_new_link = |&(hash, &parent): &(&EngineHash, &EngineHash)| {
            self.children.contains_key(hash) && self.edge(*hash).is_none_or(|edge| edge.parent != parent)
        };
        if !hashes.iter().zip(parents).any(|link| is_new_link(&link)) {
            return false;
        }
        let hashes: hashbrown::HashSet<_> = hashes.iter().collect();
        let ancestors = std::iter::successors(Some(parent), |&hash| Some(self.edge(hash)?.parent));
        ancestors.take(self.len() + 1).any(|ancestor| hashes.contains(&ancestor))
    }

    pub fn take(&mut self, hash: EngineHash) -> Option<Orphan> {
        let orphan = self.orphans.remove(&hash)?;
        self.unlink(hash, orphan.edge);
        if self.orphans.len() + 64 < self.orphans.capacity() / 4 {
            self.orphans.shrink_to_fit();
            self.children.shrink_to_fit();
        }
        Some(orphan)
    }

    pub fn take_children(&mut self, parent: EngineHash) -> Vec<(EngineHash, Orphan)> {
        let children = self.children.remove(&parent).unwrap_or_default();
        children.into_iter().filter_map(|hash| Some((hash, self.take(hash)?))).collect()
    }

    fn unlink(&mut self, hash: EngineHash, edge: Option<Edge>) {
        if let Some(edge) = edge {
            self.children.entry(edge.parent).and_replace_entry_with(|_, mut siblings| {
                siblings.retain(|sibling| *sibling != hash);
                (!siblings.is_empty()).then_some(siblings)
            });
        }
    }

    /// As the ledger's `evict`. Returns whether the block was on one of the locations.
    pub fn evict(
        &mut self,
        hash: EngineHash,
        chosen: impl Fn(&Location) -> bool,
        counted: Option<StreamId>,
        now: Time,
    ) -> bool {
        let Some(orphan) = self.orphans.get_mut(&hash) else { return false };
        let mut found = false;
        orphan.locations.retain_mut(|(location, copies)| {
            if chosen(location) {
                found = true;
                *copies = if counted == Some(location.stream) { copies.saturating_sub(1) } else { 0 };
            }
            *copies > 0
        });
        if found {
            orphan.remember(now);
        }
        if orphan.locations.is_empty() && orphan.edge.is_none() && orphan.announced.is_none() {
            self.take(hash);
        }
        found
    }

    /// Moves every block to the location that `change` gives, or off its location.
    pub fn relocate(&mut self, change: impl Fn(Location) -> Option<Location>, now: Time) {
        for orphan in self.orphans.values_mut() {
            for (old, copies) in std::mem::take(&mut orphan.locations) {
                match change(old) {
                    Some(location) if location.confirmed => orphan.locations.push((location, copies)),
                    Some(location) => orphan.claim(Claim::Cached { location, counted: false }, now),
                    None => orphan.remember(now),
                }
            }
        }
    }

    pub fn expire(&mut self, now: Time, config: &Config) {
        let dead = self.orphans.iter().filter(|(_, orphan)| !orphan.is_alive(now, config));
        for hash in dead.map(|(&hash, _)| hash).collect::<Vec<_>>() {
            self.take(hash);
        }
    }

    pub fn oldest(&self) -> Option<Time> {
        self.orphans.front().map(|(_, orphan)| orphan.since)
    }

    pub fn drop_oldest(&mut self) {
        if let Some((&hash, _)) = self.orphans.front() {
            self.take(hash);
        }
    }
}

impl From<Vec<(EngineHash, Orphan)>> for Waiting {
    fn from(orphans: Vec<(EngineHash, Orphan)>) -> Self {
        let mut waiting = Self::default();
        for (hash, orphan) in orphans {
            let entry = waiting.entry(hash, orphan.edge, orphan.since);
            *entry = Orphan { edge: entry.edge, ..orphan };
        }
        waiting
    }
}

impl From<Waiting> for Vec<(EngineHash, Orphan)> {
    fn from(waiting: Waiting) -> Self {
        waiting.orphans.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::event::Tier;

    const STREAM: StreamId = StreamId(1);

    fn edge(parent: u64, firm: bool) -> Edge {
        Edge { parent: EngineHash(parent), content: ContentHash(7), firm }
    }

    fn copy() -> Claim {
        Claim::Cached { location: Location::new(STREAM, Tier::Npu, None), counted: true }
    }

    #[test]
    fn only_a_device_store_changes_an_edge() {
        let (mut waiting, block) = (Waiting::default(), EngineHash(9));
        waiting.entry(block, Some(edge(1, false)), 0);
        waiting.entry(block, Some(edge(2, false)), 0);
        assert_eq!(waiting.edge(block), Some(edge(1, false)));
        waiting.entry(block, Some(edge(3, true)), 0);
        assert!(waiting.take_children(EngineHash(1)).is_empty());
        assert_eq!(waiting.take_children(EngineHash(3)).len(), 1);
        assert_eq!((waiting.len(), waiting.awaited_parents()), (0, 0));
    }

    #[test]
    fn a_removed_block_keeps_its_edge_for_a_while() {
        let (mut waiting, block, config) = (Waiting::default(), EngineHash(9), Config::default());
        for _ in 0..2 {
            waiting.entry(block, Some(edge(1, true)), 0).claim(copy(), 0);
        }
        let removals = [0; 3].map(|now| waiting.evict(block, |_| true, Some(STREAM), now));
        assert_eq!(removals, [true, true, false]);
        waiting.expire(config.content_ttl - 1, &config);
        assert_eq!(waiting.len(), 1);
        waiting.expire(config.content_ttl, &config);
        assert_eq!(waiting.len(), 0);
    }

    #[test]
    fn a_chain_cannot_wait_for_its_own_descendant() {
        let mut waiting = Waiting::default();
        waiting.entry(EngineHash(2), Some(edge(1, true)), 0);
        assert!(waiting.closes_cycle(EngineHash(2), &[EngineHash(1)]));
        assert!(!waiting.closes_cycle(EngineHash(0), &[EngineHash(1)]));
    }
}
