//! Removals.

use std::borrow::Cow;

use super::offload::blocks_of_chunks;
use super::{ModelIndex, Source, Tally};
use crate::bits;
use crate::ledger::{Known, Ledger, Location};
use crate::tree::{LaneId, Span, Stage};
use crate::types::event::{Attention, Remove, Skip, StreamId, Tier};
use crate::types::hash::EngineHash;

/// How many of a worker's evictions stay known in a model that has shown no lower tier.
pub(super) const EVICTIONS_KEPT: usize = 4096;
/// How many scattered hashes are looked up side by side.
const PREFETCHED_HASHES: usize = 16;

/// Resolves a list of hashes, with one probe for each stretch of neighbours.
pub(super) struct Stretches<'a> {
    rest: &'a [EngineHash],
    prefetched: usize,
    likely: Option<LaneId>,
}

impl<'a> Stretches<'a> {
    pub fn new(hashes: &'a [EngineHash]) -> Self {
        Self { rest: hashes, prefetched: 2, likely: None }
    }

    /// The next stretch, or the next hash if that is unknown.
    pub fn next(
        &mut self,
        ledger: &Ledger,
        look_up: impl Fn(EngineHash, Option<LaneId>) -> Option<Known>,
    ) -> Option<Result<Span, EngineHash>> {
        let hash = *self.rest.first()?;
        let known = look_up(hash, self.likely.take());
        let span = known.map(|known| ledger.tree().neighbours(known.slot, self.rest, known.mask));
        let count = span.map_or(1, |span| bits::count(span.mask));
        self.rest = &self.rest[count..];
        self.prefetched = self.prefetched.saturating_sub(count);
        if let Some(span) = span.filter(|_| count > 1) {
            self.likely = ledger.tree().lane_above(span).filter(|_| !self.rest.is_empty());
            self.likely.inspect(|&lane| ledger.tree().prefetch_lane(lane, Stage::Run));
        } else if self.prefetched == 0 {
            self.prefetched = self.rest.len().min(PREFETCHED_HASHES);
            for stage in Stage::PIPELINE.into_iter().rev() {
                self.rest[..self.prefetched]
                    .iter()
                    .for_each(|&hash| ledger.tree().prefetch_block(hash, stage));
            }
        }
        Some(span.ok_or(hash))
    }
}

impl ModelIndex {
    pub(super) fn remove(
        &mut self,
        source: &Source,
        remove: &Remove,
        hashes: &[EngineHash],
        tally: &mut Tally,
    ) -> Result<(), Skip> {
        let &Source { owner, now, .. } = source;
        let groups = &self.workers[owner].groups;
        if let Some(group) = remove.group.and_then(|index| groups.find(index)) {
            groups.stride(group)?;
        }
        let tier = source.tier_of(remove.medium);
        let (mut ownership, mut hashes, mut lists_more) = (0, Cow::Borrowed(hashes), false);
        if tier != Tier::Npu {
            let worker = &mut self.workers[owner];
            ownership = worker.own_tiers.number_of(remove.ownership);
            worker.own_tiers.note_removal(tier, ownership);
            if remove.group.is_none() && worker.own_tiers.foreign_chunk > 1 {
                hashes = blocks_of_chunks(&hashes, worker.own_tiers.foreign_chunk).into();
            }
            // The removal of a chunk or a tail lists all of its blocks, which others share, so one may be gone already.
            lists_more = worker.own_tiers.chunk() != Some(1) || worker.groups.tail_size().is_some();
            if !worker.own_tiers.inner_units.is_empty() && worker.groups.is_main(remove.group) {
                hashes = self.without_inner_units(owner, &hashes).into();
            }
            // A connector's events follow the device's in a batch, so they may be older than its clear.
            if !source.just_cleared {
                let location = Location { ownership, ..Location::new(source.stream, tier, remove.group) };
                self.restore_tier_if_kept(owner, location, &hashes, now);
            }
        }
        let worker = &mut self.workers[owner];
        let groups = &worker.groups;
        // An event that names no group is about full attention.
        let is_full = |index| groups.find(index).is_some_and(|group| group.attention == Attention::Full);
        let chosen = |location: &Location| {
            (location.tier, location.ownership) == (tier, ownership)
                && match (location.group, remove.group) {
                    (Some(index), None) | (None, Some(index)) => {
                        is_full(index) || tier == Tier::Npu && index == groups.lead()
                    }
                    (held, named) => held == named,
                }
        };
        let counted =
            Some(source.stream).filter(|&stream| stream != StreamId::HTTP && worker.options.count_copies);
        let (mut rest, mut found) = (Stretches::new(&hashes), 0);
        while let Some(next) =
            rest.next(&self.ledger, |hash, likely| self.ledger.known_near(owner, hash, likely))
        {
            found += match next {
                Ok(span) => bits::count(self.ledger.evict(owner, span, chosen, counted, now)),
                Err(hash) => usize::from(worker.waiting.evict(hash, chosen, counted, now)),
            };
        }
        tally.skip(Skip::UnknownBlock, if lists_more { 0 } else { hashes.len() - found });
        if !self.has_lower_tier {
            self.ledger.keep_last_evictions(owner, EVICTIONS_KEPT);
        }
        self.maintenance.count_additions(found);
        Ok(())
    }
}
