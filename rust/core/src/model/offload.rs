//! Stores below the device: on the engine's own CPU and disk tiers, and announced writes to a pool.

use super::groups::Placing;
use super::store::Chain;
use super::{ModelIndex, Offload, Source};
use crate::bits;
use crate::ledger::{Location, PlaneKind};
use crate::lower_tier::{Claim, MAX_FOREIGN_CHUNK};
use crate::tree::{Owner, Position, Span};
use crate::types::event::{Batch, Skip, Store, StreamId, Tier};
use crate::types::hash::{ContentHash, EngineHash};

impl ModelIndex {
    /// Returns how many blocks wait for their place.
    pub(super) fn store_below(
        &mut self,
        source: &Source,
        (store, batch): (&Store, &Batch),
        mut location: Location,
        placing: Placing,
    ) -> Result<usize, Skip> {
        let (owner, hashes) = (source.owner, &batch.hashes[store.hashes.clone()]);
        let Some(&last) = hashes.last() else { return Ok(0) };
        // A chunk under an engine hash would have been placed by the device.
        let is_foreign = matches!(placing, Placing::Chunk(_))
            && !store.tokens.is_empty()
            && (self.workers[owner].own_tiers.foreign_chunk > 0
                || self.ledger.known_to(owner, last).is_none());
        let worker = &mut self.workers[owner];
        let on_stream = source.stream != StreamId::HTTP;
        let is_announcement = on_stream
            && match worker.options.offload {
                // LMCache spells its medium as the pools' connectors do, but has no pool to confirm it.
                Offload::Auto if is_foreign && !worker.groups.is_unknown() => false,
                Offload::Auto => store.medium.is_some_and(|medium| medium.announces),
                offload => offload == Offload::Pool,
            };
        location.ownership = worker.own_tiers.number_of(store.ownership);
        let claim =
            if is_announcement { Claim::Announced } else { Claim::Cached { location, counted: false } };
        let mut chain = Chain::new(source, store, batch, claim);
        // On a stream with a past that we missed, no parent may only mean that the connector knows none.
        chain.trusts_root = source.complete;
        if is_announcement {
            return self.announce(&chain, store.group, placing);
        }
        if let Placing::Chunk(blocks) = placing
            && is_foreign
        {
            let waiting =
                self.store_foreign_chunks(source, &chain, &batch.tokens[store.tokens.clone()], blocks)?;
            self.workers[owner].own_tiers.learn_connector(store, location);
            self.drop_tier_if_reset(owner, location, last, source.now);
            return Ok(waiting);
        }
        if on_stream {
            self.learn_chunk(source, store, hashes, placing)?;
            self.workers[owner].own_tiers.learn_connector(store, location);
            self.drop_tier_if_reset(owner, location, last, source.now);
        }
        match placing {
            Placing::ByContent => self.store_by_content(chain),
            Placing::ByHash | Placing::Chunk(_) => Ok(self.store_by_hash(&chain)),
            Placing::Tail => {
                // The event names no salt, and no device store has placed a tail's first units.
                chain.trusts_root &= !self.workers[owner].own_tiers.has_roots();
                // It describes every unit from the start of the block, but the tier knows it by the last.
                let (units, last) = chain.split_at(hashes.len() - 1);
                self.workers[owner].own_tiers.inner_units.extend(units.hashes);
                self.store_by_content(Chain { claim: Claim::Described, ..units })?;
                self.store_by_content(last)
            }
        }
    }

    fn announce(&mut self, chain: &Chain, group: Option<u8>, placing: Placing) -> Result<usize, Skip> {
        let waiting = match placing {
            Placing::ByContent => self.store_by_content(*chain)?,
            Placing::ByHash | Placing::Tail | Placing::Chunk(_) => self.store_by_hash(chain),
        };
        if let Some(group) = group.filter(|_| self.workers[chain.owner].groups.sole().is_none()) {
            for &hash in chain.hashes {
                self.add_announced_group(hash, group, chain.now);
            }
        }
        Ok(waiting)
    }

    fn learn_chunk(
        &mut self,
        source: &Source,
        store: &Store,
        hashes: &[EngineHash],
        placing: Placing,
    ) -> Result<(), Skip> {
        let worker = &mut self.workers[source.owner];
        if !worker.groups.is_main(store.group) {
            return Ok(());
        }
        let own_size = worker.groups.shape.block_size;
        match placing {
            Placing::Tail => {}
            Placing::Chunk(_) if self.ledger.known_to(source.owner, hashes[0]).is_none() => {
                return Err(Skip::BlockSizeMismatch);
            }
            Placing::Chunk(blocks) => worker.own_tiers.state_chunk(blocks),
            // vLLM describes one chunk an event. SGLang, which names no group, lists blocks that stand alone.
            _ if !store.contents.is_empty() => {
                worker.own_tiers.state_chunk(if store.group.is_some() { hashes.len() } else { 1 });
            }
            // Up to 0.19, vLLM's placeholders give the size of a chunk.
            _ if store.block_size >= own_size && !worker.groups.is_unknown() => {
                worker.own_tiers.state_chunk((store.block_size / own_size) as usize);
            }
            _ => {
                for &hash in hashes {
                    if !self.workers[source.owner].own_tiers.wants_chunk_ends() {
                        break;
                    }
                    if let Some(known) = self.ledger.known_to(source.owner, hash) {
                        self.add_chunk_end(source.owner, known.slot.span(), source.complete);
                    }
                }
            }
        }
        Ok(())
    }

    /// The removal of a described tail lists all its units. Leaves out those that only lead to the next hash.
    pub(super) fn without_inner_units(&self, owner: Owner, removed: &[EngineHash]) -> Vec<EngineHash> {
        let parent_of = |&hash| self.ledger.tree().parent_hash(self.ledger.known_to(owner, hash)?.slot);
        let is_inner = |at: usize| {
            self.workers[owner].own_tiers.inner_units.contains(&removed[at])
                && removed.get(at + 1).and_then(parent_of) == Some(removed[at])
        };
        (0..removed.len()).filter(|&at| !is_inner(at)).map(|at| removed[at]).collect()
    }

    /// Notes that a chunk ends with this block.
    pub(super) fn add_chunk_end(&mut self, owner: Owner, block: Span, is_complete: bool) {
        let tree = self.ledger.tree();
        let position = tree.depth(tree.run_of(block.lane)) + bits::end(block.mask);
        self.workers[owner].own_tiers.add_chunk_end(position, is_complete);
    }

    /// Cuts chunks that have hashes of the connector's own into the engine's blocks. The last block of each
    /// keeps the chunk's hash, and the others get hashes made from it.
    fn store_foreign_chunks(
        &mut self,
        source: &Source,
        chunks: &Chain,
        tokens: &[u32],
        blocks: usize,
    ) -> Result<usize, Skip> {
        let worker = &self.workers[source.owner];
        let hashes = blocks_of_chunks(chunks.hashes, blocks);
        let mut contents: Vec<_> = worker.groups.shape.hashes(tokens).take(hashes.len()).collect();
        // It lacks the lookahead of its last block, or is a prompt's unfinished last chunk.
        if contents.len() < hashes.len()
            || !(worker.own_tiers.foreign_chunk..=MAX_FOREIGN_CHUNK).contains(&blocks)
        {
            return Err(Skip::BlockSizeMismatch);
        }
        if worker.own_tiers.has_roots() || !source.complete {
            contents[0] = self.proven_start(source, chunks, &contents).ok_or(Skip::UnknownRoot)?;
        }
        self.workers[source.owner].own_tiers.foreign_chunk = blocks;
        self.store_by_content(Chain { hashes: &hashes, contents: &contents, trusts_root: true, ..*chunks })
    }

    /// The content hash that the first of these blocks has on the worker's device, if only one of its prompts
    /// has these tokens. Such a chunk names no salt or adapter, and has the same hash under all of them.
    fn proven_start(&self, source: &Source, chunks: &Chain, contents: &[ContentHash]) -> Option<ContentHash> {
        let (tree, owner) = (self.ledger.tree(), chunks.owner);
        let position_of = |hash| Some(tree.position(self.ledger.known_to(owner, hash)?.slot));
        let parent = chunks.parent.map_or(Some(Position::ROOT), position_of)?;
        let mut prompt = Vec::new();
        for segment in tree.ascend(parent) {
            prompt.extend(
                (0..segment.len).rev().map(|offset| tree.content(Position::new(segment.run, offset))),
            );
        }
        prompt.reverse();
        prompt.extend(contents);
        let given = prompt[0];
        let mut proven = self.workers[owner].own_tiers.roots_like(given).into_iter().filter_map(|root| {
            prompt[0] = root;
            let end = *tree.existing(Position::ROOT, &prompt).get(prompt.len() - 1)?;
            let holds = self
                .ledger
                .run_holds(owner, end.run(), 1 << end.offset(), |&kind| kind != PlaneKind::Retired);
            (!holds.is_empty()).then_some((root, end))
        });
        let (root, end) = proven.next().filter(|_| proven.next().is_none())?;
        // After lost batches the request's own store may be missing, and a remembered one be another's.
        let on_device =
            |kind: &PlaneKind| kind.location().is_some_and(|at| at.tier == Tier::Npu && at.confirmed);
        if !source.complete
            && self.ledger.run_holds(owner, end.run(), 1 << end.offset(), on_device).is_empty()
        {
            return None;
        }
        let start = if chunks.parent.is_some() { (root == given).then_some(contents[0])? } else { root };
        position_of(*chunks.hashes.last()?).is_none_or(|known| known == end).then_some(start)
    }
}

/// The engine hashes under which the blocks of these chunks are held.
pub(super) fn blocks_of_chunks(chunks: &[EngineHash], blocks: usize) -> Vec<EngineHash> {
    chunks.iter().flat_map(|chunk| (0..blocks).rev().map(|back| chunk.within_chunk(back))).collect()
}
