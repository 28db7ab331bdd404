//! Window groups whose blocks are finer than the index's, as DeepSeek-V4 has.
//!
//! A fine block that ends where one of the index's blocks does has that block's engine hash, and is held in
//! its place. The others have no place on any prompt's path. Each is put under the root, where no query
//! finds it, so that copies, gaps and pools work for it as for any block. A table lists, for each of the
//! index's blocks, the fine ones before its end.
//!
//! ```text
//! full attention  |               H               |
//! window group    |   -   |   -   |   f   |   H   |      listed for H: [f]
//! ```

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::groups::Group;
use super::resume::Lookup;
use super::view::WorkerView;
use super::{ModelIndex, Source};
use crate::bits;
use crate::tree::{Scope, Slot, Tree};
use crate::types::event::{Batch, Tier};
use crate::types::hash::{ContentHash, EngineHash};

/// By the engine hash of a block and a fine block size: the fine blocks before its last, nearest first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FineBlocks(HashMap<(EngineHash, u32), SmallVec<EngineHash, 3>>);

impl FineBlocks {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Drops the lists of blocks that nobody holds or remembers.
    pub fn expire(&mut self, tree: &Tree) {
        self.0.retain(|&(hash, _), _| tree.find(hash, Scope::SHARED).is_some());
        if self.0.len() < self.0.capacity() / 4 {
            self.0.shrink_to_fit();
        }
    }
}

/// The content hash under which a fine block hangs from the root.
fn stand_in(hash: EngineHash) -> ContentHash {
    ContentHash(hash.0).unmatchable()
}

impl ModelIndex {
    /// Runs after a whole batch, because only full attention's store shows which hashes end its blocks, and
    /// that may come last.
    pub fn place_fine_blocks(&mut self, source: &Source, batch: &Batch) {
        if !self.workers[source.owner].groups.has_finer_window() {
            return;
        }
        for store in batch.stores().filter(|store| source.tier_of(store.medium) == Tier::Npu) {
            let groups = &self.workers[source.owner].groups;
            let group = store.group.and_then(|index| groups.find(index));
            if let Some(&group) = group.filter(|group| group.is_window() && groups.is_finer(group))
                && store.block_size == group.block_size
            {
                let per_block = (groups.shape.block_size / group.block_size) as usize;
                self.list_fine_blocks(source, &batch.hashes[store.hashes.clone()], &group, per_block);
            }
        }
    }

    /// A store leaves out fine blocks that no hit needs, but those just before a block's end are adjacent.
    fn list_fine_blocks(&mut self, source: &Source, hashes: &[EngineHash], group: &Group, per_block: usize) {
        let mut first = 0;
        for (at, &hash) in hashes.iter().enumerate() {
            let (tree, waiting) = (self.ledger.tree(), &self.workers[source.owner].waiting);
            let known = self.ledger.known_to(source.owner, hash);
            let ends_a_block = match known {
                Some(known) => tree.content(tree.position(known.slot)) != stand_in(hash),
                None => waiting.edge(hash).is_some(),
            };
            if ends_a_block {
                let before = hashes[first..at].iter().rev().take(per_block - 1);
                let listed = self.fine_blocks.0.entry((hash, group.block_size)).or_default();
                if before.len() >= listed.len() {
                    *listed = before.copied().collect();
                }
                first = at + 1;
            } else if known.is_none()
                && waiting.get(hash).is_some_and(|orphan| orphan.is_alive(source.now, &self.config))
            {
                let mut spans = Vec::new();
                if self
                    .place(source.owner, None, (&[hash], &[stand_in(hash)]), &mut spans, source.now)
                    .is_ok()
                {
                    self.attach_waiting(source.owner, &spans, source.now);
                    self.join_pools(spans[0], source.now);
                }
            }
        }
    }
}

impl WorkerView<'_> {
    /// Whether a group has the fine blocks under the last `tokens` before `end`. The caller has checked those
    /// that end the index's blocks.
    pub fn has_fine_blocks(&self, lookup: &Lookup, end: usize, group: &Group, tokens: usize) -> bool {
        let tree = self.index.ledger.tree();
        let per_block = self.block_size() / group.block_size as usize;
        let mut needed = tokens.div_ceil(group.block_size as usize);
        for block in (lookup.start..end).rev() {
            if needed <= 1 {
                break;
            }
            let (at, count) = (self.path.position(block + 1), needed.min(per_block) - 1);
            let holds =
                self.own_and_pools(tree.holds(at.run())).filter(|hold| bits::has(hold.mask, at.offset()));
            let mut lists = holds.filter_map(|hold| {
                let hash = tree.hash(Slot::new(hold.lane, at.offset()));
                self.index.fine_blocks.0.get(&(hash, group.block_size))?.get(..count)
            });
            if !lists.any(|list| list.iter().all(|&hash| self.holds_hash(hash, lookup.sources, group))) {
                return false;
            }
            needed -= count + 1;
        }
        true
    }
}
