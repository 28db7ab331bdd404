//! What an engine's offload events reveal of the connector behind its own CPU and disk tiers.
//!
//! A connector may store several blocks as one *chunk*, which it loads whole or not at all, and knows by the
//! engine hash of its last block.

use std::collections::VecDeque;

use hashbrown::HashSet;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::config::{Config, Time};
use crate::ledger::Location;
use crate::types::event::{Ownership, Store, StreamId, Tier};
use crate::types::hash::{ContentHash, EngineHash};

/// In blocks. Each hash in a removal stands for as many, so this bounds what one event can cost.
pub const MAX_FOREIGN_CHUNK: usize = 1024;
/// After a late start, a few chunk ends may share a factor by chance. So many do not.
const ENDS_FOR_PROOF: u8 = 8;
/// Further names of `ownership` share the last number, so that their removals take too much.
const OWNERSHIPS: usize = 3;
/// A chunk is announced within a few steps of its device store, so the latest roots are enough.
const ROOTS_KEPT: usize = 256;

/// What a connector does when it holds a prompt up to its very last token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It leaves out the last block, as the device does.
    #[default]
    LeavesLastBlock,
    /// It loads every block, and the engine counts one token less.
    LeavesLastToken,
    /// It loads every block, and the engine counts them all.
    Whole,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct OwnTiers {
    /// Blocks in a chunk, by events that show it. Zero until one does, as are the next two.
    stated_chunk: usize,
    /// The greatest common divisor of the positions at which placeholders end.
    inferred_chunk: usize,
    /// Blocks in a chunk that has a hash of the connector's own, as `LMCache` gives it.
    pub foreign_chunk: usize,
    /// How many placeholders have given `inferred_chunk`, up to [`ENDS_FOR_PROOF`].
    ends_seen: u8,
    pub ending: Ending,
    ownerships: SmallVec<Ownership, OWNERSHIPS>,
    /// The CPU tier is spelled as by connectors that never announce a removal.
    is_cpu_silent: bool,
    /// One bit for each tier and ownership that has announced a removal.
    removing: u8,
    /// The units that tails have listed before their last. Such a unit may also end a shorter tail.
    pub inner_units: HashSet<EngineHash>,
    /// (without, with) adapter and salt: the first content hashes of the device's latest such prompts.
    roots: VecDeque<(ContentHash, ContentHash)>,
}

impl OwnTiers {
    /// Blocks in a chunk; none while the events leave that open.
    pub fn chunk(&self) -> Option<usize> {
        match (self.foreign_chunk, self.stated_chunk, self.inferred_chunk) {
            (chunk @ 1.., ..) | (_, chunk @ 1.., _) => Some(chunk),
            (.., 0 | 1) => Some(1),
            (.., chunk) => (self.ends_seen == ENDS_FOR_PROOF).then_some(chunk),
        }
    }

    /// Whether a snapshot's figures are ones that events could have given.
    pub fn is_sound(&self) -> bool {
        let largest = self.stated_chunk.max(self.inferred_chunk);
        u32::try_from(largest).is_ok()
            && self.foreign_chunk <= MAX_FOREIGN_CHUNK
            && self.ends_seen <= ENDS_FOR_PROOF
    }

    pub fn state_chunk(&mut self, blocks: usize) {
        self.stated_chunk = gcd(self.stated_chunk, blocks);
    }

    /// Whether the position of another placeholder could still change the chunk size.
    pub fn wants_chunk_ends(&self) -> bool {
        self.stated_chunk == 0 && self.inferred_chunk != 1
    }

    /// A connector stores a prompt's chunks from the first on, so a complete stream proves the size at once.
    pub fn add_chunk_end(&mut self, position: usize, is_complete: bool) {
        self.inferred_chunk = gcd(self.inferred_chunk, position);
        self.ends_seen = if is_complete { ENDS_FOR_PROOF } else { ENDS_FOR_PROOF.min(self.ends_seen + 1) };
    }

    /// Chunks are counted in the engine's blocks, so they must be learned again when those change.
    pub fn forget_chunks(&mut self) {
        (self.stated_chunk, self.inferred_chunk, self.foreign_chunk, self.ends_seen) = Default::default();
    }

    /// Recognises the connector by a store on its first tier.
    pub fn learn_connector(&mut self, store: &Store, location: Location) {
        if location.tier != Tier::Cpu || location.ownership != 0 {
            return;
        }
        let is_announcement = store.medium.is_some_and(|medium| medium.announces);
        self.is_cpu_silent |= is_announcement;
        self.ending = match (store.group, store.contents.is_empty(), store.block_size) {
            _ if self.foreign_chunk > 0 => Ending::LeavesLastToken,
            // A store connector, or vLLM's SimpleCPUOffloadConnector.
            _ if is_announcement || store.has_locality => Ending::LeavesLastBlock,
            // vLLM's OffloadingConnector from 0.20, and before.
            (Some(_), ..) | (None, true, 0) => Ending::Whole,
            (None, true, _) => Ending::LeavesLastToken,
            // SGLang's host cache.
            (None, false, _) => Ending::LeavesLastBlock,
        };
    }

    /// vLLM's offloading connector wants a window's whole length, and all others one token less.
    pub fn window_slack(&self) -> usize {
        usize::from(self.ending == Ending::LeavesLastBlock)
    }

    /// The number by which locations know an `ownership`.
    pub fn number_of(&mut self, ownership: Ownership) -> u8 {
        if ownership == 0 {
            return 0;
        }
        if self.ownerships.len() < OWNERSHIPS && !self.ownerships.contains(&ownership) {
            self.ownerships.push(ownership);
        }
        self.ownerships.iter().position(|&known| known == ownership).map_or(OWNERSHIPS, |at| at + 1) as u8
    }

    pub fn note_removal(&mut self, tier: Tier, ownership: u8) {
        self.removing |= removal_bit(tier, ownership);
    }

    /// How long a block lasts there without a sign of life, if the tier may lose blocks without saying so.
    pub fn lifetime(&self, location: &Location, config: &Config) -> Option<Time> {
        if location.stream == StreamId::HTTP
            || self.removing & removal_bit(location.tier, location.ownership) != 0
        {
            return None;
        }
        match location.tier {
            Tier::Disk => Some(config.pool_ttl),
            // LMCache's memory is small, and turns over in minutes.
            Tier::Cpu if self.is_cpu_silent && self.foreign_chunk > 0 => {
                Some(config.pool_ttl.min(config.offload_ttl))
            }
            Tier::Cpu if self.is_cpu_silent => Some(config.pool_ttl),
            Tier::Cpu | Tier::Npu => None,
        }
    }

    pub fn add_root(&mut self, plain: ContentHash, rooted: ContentHash) {
        self.roots.truncate(ROOTS_KEPT - 1);
        self.roots.push_front((plain, rooted));
    }

    /// Whether the device has stored any prompt with an adapter or a salt.
    pub fn has_roots(&self) -> bool {
        !self.roots.is_empty()
    }

    /// The content hashes that the tokens of this first block have had, under any adapter and salt or none.
    pub fn roots_like(&self, first: ContentHash) -> Vec<ContentHash> {
        let plain = self.roots.iter().find(|(_, rooted)| *rooted == first).map_or(first, |&(plain, _)| plain);
        let mut roots = vec![plain];
        for &(_, rooted) in self.roots.iter().filter(|(other, _)| *other == plain) {
            if !roots.contains(&rooted) {
                roots.push(rooted);
            }
        }
        roots
    }
}

fn removal_bit(tier: Tier, ownership: u8) -> u8 {
    1 << (u8::from(tier == Tier::Disk) * 4 + ownership % 4)
}

fn gcd(left: usize, right: usize) -> usize {
    if right == 0 { left } else { gcd(right, left % right) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_complete_stream_gives_the_chunk_size_at_once() {
        let mut tiers = OwnTiers::default();
        assert_eq!(tiers.chunk(), Some(1));
        for end in [8, 4, 12] {
            tiers.add_chunk_end(end, true);
        }
        assert_eq!(tiers.chunk(), Some(4));
    }

    #[test]
    fn after_a_late_start_a_common_factor_may_be_chance() {
        let mut tiers = OwnTiers::default();
        tiers.add_chunk_end(6, false);
        assert_eq!(tiers.chunk(), None);
        let mut single = tiers.clone();
        single.add_chunk_end(7, false);
        assert_eq!(single.chunk(), Some(1));
        for chunks in 1..8 {
            tiers.add_chunk_end(2 * chunks, false);
        }
        assert_eq!(tiers.chunk(), Some(2));
    }

    #[test]
    fn a_disk_tier_ages_until_it_announces_a_removal() {
        let (mut tiers, config) = (OwnTiers::default(), Config::default());
        let [cpu, disk] = [Tier::Cpu, Tier::Disk].map(|tier| Location::new(StreamId(1), tier, None));
        tiers.note_removal(Tier::Disk, 1);
        assert_eq!(
            (tiers.lifetime(&cpu, &config), tiers.lifetime(&disk, &config)),
            (None, Some(config.pool_ttl))
        );
        tiers.note_removal(Tier::Disk, 0);
        assert_eq!(tiers.lifetime(&disk, &config), None);
    }

    #[test]
    fn ownerships_beyond_the_limit_share_a_number() {
        let mut tiers = OwnTiers::default();
        assert_eq!([0, 11, 13, 11, 15, 17].map(|ownership| tiers.number_of(ownership)), [0, 1, 2, 1, 3, 3]);
    }
}
