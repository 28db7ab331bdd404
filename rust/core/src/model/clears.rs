//! Clears, and the doubt that they leave about an engine's own lower tiers.
//!
//! The same event stands for a reset of the device alone and for a reset of everything. So the lower tiers'
//! blocks are hidden, until an event about one of them shows which it was.

use super::remove::EVICTIONS_KEPT;
use super::{ModelIndex, Source};
use crate::config::Time;
use crate::ledger::{Location, PlaneKind};
use crate::tree::Owner;
use crate::types::event::{StreamId, Tier};
use crate::types::hash::EngineHash;

/// Blocks that have been in doubt through so many clears are given up.
const CLEARS_KEPT: u8 = 3;

impl ModelIndex {
    /// The cleared blocks stay known as evicted ones do, until the next clear.
    pub(super) fn clear(&mut self, source: &Source, tier: Tier) {
        let is_engines = tier == Tier::Npu && source.stream != StreamId::HTTP;
        self.workers[source.owner].habits.is_incomplete &= !is_engines;
        let every_tier = is_engines && self.workers[source.owner].options.sglang;
        let after = |location: Location| match location {
            _ if every_tier || location.tier == tier => None,
            Location { confirmed: false, clears: 0, .. } => Some(location),
            _ if !is_engines => Some(location),
            Location { clears, .. } => {
                (clears < CLEARS_KEPT).then(|| Location { confirmed: false, clears: clears + 1, ..location })
            }
        };
        let account = self.ledger.account(source.owner);
        let cleared = account.blocks(|plane| plane.kind.location().is_some_and(|&at| after(at).is_none()));
        self.maintenance.count_additions(cleared);
        let keeps_all = self.has_lower_tier;
        self.ledger.recast(source.owner, |plane| match plane.kind {
            PlaneKind::Cache(location) if let Some(location) = after(location) => PlaneKind::Cache(location),
            PlaneKind::Cache(_) if keeps_all || plane.blocks <= EVICTIONS_KEPT => {
                PlaneKind::Cleared(source.now)
            }
            PlaneKind::Cleared(_) if cleared == 0 => plane.kind,
            PlaneKind::Cache(_) | PlaneKind::Cleared(_) => PlaneKind::Retired,
            kind => kind,
        });
        self.workers[source.owner].waiting.relocate(after, source.now);
    }

    /// Whether any of the worker's blocks are in doubt because of a clear.
    pub(super) fn doubts_cleared_tiers(&self, owner: Owner) -> bool {
        let mut planes = self.ledger.account(owner).planes.iter();
        planes.any(|plane| {
            plane.blocks > 0 && plane.kind.location().is_some_and(|location| location.clears > 0)
        })
    }

    /// The fewest clears since any of these blocks was stored on that tier; none if none of them is there.
    fn clears_since(&self, owner: Owner, tier: Location, hashes: &[EngineHash]) -> Option<u8> {
        let known = hashes.iter().filter_map(|&hash| self.ledger.known_to(owner, hash));
        let holds = known.flat_map(|known| self.ledger.owner_holds(owner, known.slot.span(), |_| true));
        let locations = holds.filter_map(|hold| self.ledger.plane(hold.holder).kind.location().copied());
        let same_group = |at: &Location| at.group.zip(tier.group).is_none_or(|(held, named)| held == named);
        locations.filter(|at| is_same_tier(at, &tier) && same_group(at)).map(|at| at.clears).min()
    }

    /// A tier that removes a block from before a clear has outlived that clear, and all since.
    pub(super) fn restore_tier_if_kept(
        &mut self,
        owner: Owner,
        tier: Location,
        removed: &[EngineHash],
        now: Time,
    ) {
        if self.doubts_cleared_tiers(owner)
            && let Some(outlived @ 1..) = self.clears_since(owner, tier, removed)
        {
            self.relocate(owner, now, |location| {
                if !is_same_tier(&location, &tier) || location.clears == 0 {
                    return location;
                }
                let clears = location.clears.saturating_sub(outlived);
                Location { confirmed: clears == 0, clears, ..location }
            });
        }
    }

    /// A tier that stores a block from before a clear again had lost it, and so everything from that time.
    pub(super) fn drop_tier_if_reset(&mut self, owner: Owner, tier: Location, stored: EngineHash, now: Time) {
        if self.doubts_cleared_tiers(owner)
            && let Some(since @ 1..) = self.clears_since(owner, tier, &[stored])
        {
            let is_lost = |at: &Location| is_same_tier(at, &tier) && at.clears >= since;
            self.ledger.recast(owner, |plane| match plane.kind {
                PlaneKind::Cache(at) if is_lost(&at) => PlaneKind::Cleared(now),
                kind => kind,
            });
            self.workers[owner].waiting.relocate(|at| (!is_lost(&at)).then_some(at), now);
        }
    }
}

fn is_same_tier(left: &Location, right: &Location) -> bool {
    (left.tier, left.ownership) == (right.tier, right.ownership)
}
