//! Removals and clears.

use super::{ModelIndex, Source, Tally};
use crate::bits;
use crate::ledger::{Known, Ledger, Role, Shelf};
use crate::tree::{LaneId, Span, Stage};
use crate::types::event::{Attention, Remove, Skip, StreamId, Tier};
use crate::types::hash::EngineHash;

/// How many of a worker's evictions stay known in a model that has shown no lower tier.
const EVICTIONS_KEPT: usize = 4096;
/// How many scattered names are looked up side by side.
const LOOKAHEAD: usize = 16;

/// Resolves a list of names, with one probe for each stretch of neighbours.
pub(super) struct Names<'a> {
    rest: &'a [EngineHash],
    warmed: usize,
    likely: Option<LaneId>,
}

impl<'a> Names<'a> {
    pub fn new(names: &'a [EngineHash]) -> Self {
        Self { rest: names, warmed: 2, likely: None }
    }

    /// The next stretch, or the next name if that is unknown.
    pub fn next(
        &mut self,
        ledger: &Ledger,
        look_up: impl Fn(EngineHash, Option<LaneId>) -> Option<Known>,
    ) -> Option<Result<Span, EngineHash>> {
        let name = *self.rest.first()?;
        let known = look_up(name, self.likely.take());
        let span = known.map(|known| ledger.tree.neighbours(known.slot, self.rest, known.mask));
        let count = span.map_or(1, |span| bits::count(span.mask));
        self.rest = &self.rest[count..];
        self.warmed = self.warmed.saturating_sub(count);
        if let Some(span) = span.filter(|_| count > 1) {
            self.likely = ledger.tree.lane_above(span).filter(|_| !self.rest.is_empty());
            self.likely.inspect(|&lane| ledger.tree.warm_lane(lane, Stage::Run));
        } else if self.warmed == 0 {
            self.warmed = self.rest.len().min(LOOKAHEAD);
            for stage in Stage::PIPELINE.into_iter().rev() {
                self.rest[..self.warmed].iter().for_each(|&name| ledger.tree.warm_block(name, stage));
            }
        }
        Some(span.ok_or(name))
    }
}

impl ModelIndex {
    pub(super) fn remove(
        &mut self,
        source: &Source,
        remove: &Remove,
        names: &[EngineHash],
        tally: &mut Tally,
    ) -> Result<(), Skip> {
        let &Source { owner, now, .. } = source;
        let worker = &mut self.workers[owner];
        let groups = &worker.groups;
        if let Some(group) = remove.group.and_then(|index| groups.find(index)) {
            groups.stride(group)?;
        }
        let tier = source.tier_of(remove.medium);
        // An event that names no group is about full attention.
        let is_full = |index| groups.find(index).is_some_and(|group| group.attention == Attention::Full);
        let chosen = |shelf: &Shelf| {
            shelf.tier == tier
                && match (shelf.group, remove.group) {
                    (Some(index), None) | (None, Some(index)) => {
                        is_full(index) || tier == Tier::Npu && index == groups.lead()
                    }
                    (held, named) => held == named,
                }
        };
        let counted =
            Some(source.stream).filter(|&stream| stream != StreamId::HTTP && worker.options.count_copies);
        let (mut rest, mut found) = (Names::new(names), 0);
        while let Some(next) =
            rest.next(&self.ledger, |name, likely| self.ledger.known_near(owner, name, likely))
        {
            found += match next {
                Ok(span) => bits::count(self.ledger.evict(owner, span, chosen, counted, now)),
                Err(name) => usize::from(worker.waiting.evict(name, chosen, counted, now)),
            };
        }
        tally.skip(Skip::UnknownBlock, names.len() - found);
        if !self.has_lower_tier {
            self.ledger.keep_last_evictions(owner, EVICTIONS_KEPT);
        }
        self.upkeep.count_additions(found);
        Ok(())
    }

    /// The cleared blocks stay known as evicted ones do, until the next clear.
    pub(super) fn clear(&mut self, source: &Source, tier: Tier) {
        let every_tier =
            tier == Tier::Npu && source.stream != StreamId::HTTP && self.workers[source.owner].options.sglang;
        let is_cleared = |shelf: &Shelf| every_tier || shelf.tier == tier;
        let keeps_all = self.has_lower_tier;
        let cleared =
            self.ledger.account(source.owner).blocks(|plane| plane.role.shelf().is_some_and(is_cleared));
        self.upkeep.count_additions(cleared);
        if cleared > 0 {
            self.ledger.recast(source.owner, |plane| match plane.role {
                Role::Cache(shelf) if !is_cleared(&shelf) => plane.role,
                Role::Cache(_) if keeps_all || plane.blocks <= EVICTIONS_KEPT => Role::Cleared(source.now),
                Role::Cache(_) | Role::Cleared(_) => Role::Retired,
                role => role,
            });
        }
        self.workers[source.owner]
            .waiting
            .reshelve(|shelf| (!is_cleared(&shelf)).then_some(shelf), source.now);
    }
}
