//! Pool events, and their join with what engines have said.

use smallvec::SmallVec;

use super::remove::Stretches;
use super::{ModelIndex, Tally};
use crate::bits;
use crate::config::Time;
use crate::ledger::{Location, PlaneKind};
use crate::lower_tier::Reach;
use crate::tree::{Owner, Span};
use crate::types::event::{PoolAction, PoolEvent, Skip, StreamId, Tier};
use crate::types::hash::EngineHash;

impl ModelIndex {
    /// Returns how many of the event's blocks the model had, if it is a removal.
    pub fn apply_pool(
        &mut self,
        (stream, reach): (StreamId, Reach),
        event: &PoolEvent,
        hashes: &[EngineHash],
        tally: &mut Tally,
        now: Time,
    ) -> Result<usize, Skip> {
        self.has_lower_tier = true;
        let tier = event.tier.unwrap_or(Tier::Cpu);
        let pool = self.pools.find(stream, &event.backend);
        match (event.action, pool) {
            (PoolAction::Stored, _) => {
                let pool = pool
                    .or_else(|| self.add_backend(stream, &event.backend, reach))
                    .ok_or(Skip::TooManyBackends)?;
                self.pool_store(pool, tier, hashes, now);
                tally.pool_stored_blocks += hashes.len() as u64;
            }
            (PoolAction::Removed, Some(pool)) => return Ok(self.pool_remove(pool, tier, hashes, now)),
            (PoolAction::Cleared, Some(pool)) => {
                let is_cleared = |tier| event.tier.is_none_or(|named| named == tier);
                self.maintenance.count_additions(self.ledger.account(pool).blocks(|_| true));
                self.ledger.recast(pool, |plane| match plane.kind {
                    PlaneKind::Cache(location) if is_cleared(location.tier) => PlaneKind::Cleared(now),
                    PlaneKind::Cleared(_) => PlaneKind::Retired,
                    kind => kind,
                });
                self.pending.drop_where(|wait| wait.pool == pool && is_cleared(wait.tier));
            }
            (_, None) => {}
        }
        Ok(0)
    }

    /// A restarted pool may have kept its blocks, and will not announce them again.
    pub fn unconfirm_pools(&mut self, stream: StreamId, now: Time) {
        for pool in self.end_waits(stream) {
            self.unconfirm(pool, stream, now);
        }
    }

    pub fn remove_pools(&mut self, stream: StreamId) {
        for pool in self.end_waits(stream) {
            self.pools.remove(pool);
            self.ledger.close(pool);
        }
        self.joined.remove(&stream);
    }

    /// Returns the stream's backends.
    fn end_waits(&mut self, stream: StreamId) -> Vec<Owner> {
        let pools = self.pools.of_stream(stream);
        if !pools.is_empty() {
            self.pending
                .drop_where(|wait| self.pools.get(wait.pool).is_none_or(|backend| backend.stream == stream));
        }
        pools
    }

    fn add_backend(&mut self, stream: StreamId, label: &str, reach: Reach) -> Option<Owner> {
        let pool = self.ledger.open(true)?;
        self.pools.add(pool, stream, label, reach);
        Some(pool)
    }

    fn pool_store(&mut self, pool: Owner, tier: Tier, hashes: &[EngineHash], now: Time) {
        let mut rest = Stretches::new(hashes);
        while let Some(next) = rest.next(&self.ledger, |hash, _| self.ledger.agreed(hash, |_| true)) {
            match next {
                Ok(span) => self.pool_hold(pool, tier, span, now),
                Err(hash) => self.pending.add(hash, pool, tier, now),
            }
        }
        self.maintenance.count_additions(hashes.len());
    }

    fn pool_remove(&mut self, pool: Owner, tier: Tier, hashes: &[EngineHash], now: Time) -> usize {
        let mut found = 0;
        if !self.pending.is_empty() {
            found += hashes.iter().filter(|&&hash| self.pending.remove(hash, pool, tier)).count();
        }
        let mut rest = Stretches::new(hashes);
        while let Some(next) =
            rest.next(&self.ledger, |hash, likely| self.ledger.known_near(pool, hash, likely))
        {
            found += next.map_or(0, |span| {
                bits::count(self.ledger.evict(pool, span, |location| location.tier == tier, None, now))
            });
        }
        self.maintenance.count_additions(found);
        found
    }

    /// Gives newly placed blocks to the pools that waited for them.
    pub(super) fn join_pools(&mut self, span: Span, now: Time) {
        if self.pending.is_empty() {
            return;
        }
        let mut joins: SmallVec<(Owner, Tier, u64), 2> = SmallVec::new();
        for slot in self.ledger.tree().uncontested(span).slots() {
            let waits = self.pending.take(self.ledger.tree().hash(slot));
            for wait in waits.iter().filter(|wait| now.saturating_sub(wait.since) < self.config.pending_ttl) {
                match joins.iter_mut().find(|(pool, tier, _)| (*pool, *tier) == (wait.pool, wait.tier)) {
                    Some((_, _, mask)) => *mask |= slot.span().mask,
                    None => joins.push((wait.pool, wait.tier, slot.span().mask)),
                }
            }
        }
        for (pool, tier, mask) in joins {
            self.pool_hold(pool, tier, span.within(mask), now);
        }
    }

    fn pool_hold(&mut self, pool: Owner, tier: Tier, span: Span, now: Time) {
        let Some(stream) = self.pools.get(pool).map(|backend| backend.stream) else { return };
        let holder = self
            .ledger
            .holder(pool, PlaneKind::Cache(Location { stream, tier, group: None, confirmed: true }));
        self.ledger.add(holder, span, now);
        *self.joined.entry(stream).or_default() += bits::count(span.mask) as u64;
        self.revive_ancestors(pool, span, now);
    }

    /// Connectors skip blocks that the pool has, so a store is a sign of life of everything before it.
    fn revive_ancestors(&mut self, pool: Owner, of: Span, now: Time) {
        let mut end = self.ledger.tree().parent(self.ledger.tree().position(of.last()));
        let own_run = self.ledger.tree().run_of(of.lane);
        loop {
            let Some(segment) = self.ledger.tree().ascend(end).next() else { return };
            end = self.ledger.tree().above(segment.run);
            let holds = self
                .ledger
                .run_holds(pool, segment.run, bits::below(segment.len), |kind| kind.location().is_some());
            let mut was_fresh = !holds.is_empty();
            for hold in holds {
                let PlaneKind::Cache(location) = self.ledger.plane(hold.holder).kind else { continue };
                if hold.stamp != now || !location.confirmed {
                    let heir =
                        self.ledger.holder(pool, PlaneKind::Cache(Location { confirmed: true, ..location }));
                    self.ledger.transfer(&hold, heir, now);
                    was_fresh = false;
                }
            }
            // A store in this very millisecond has been this way.
            if was_fresh && segment.run != own_run {
                return;
            }
        }
    }
}
