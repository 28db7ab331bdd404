//! Pool events, and their join with what engines have said.
//!
//! A pool's event says where a block is, by its engine hash. Only an engine's event says what the block is.

use smallvec::SmallVec;

use super::remove::Stretches;
use super::{ModelIndex, Tally};
use crate::bits;
use crate::config::Time;
use crate::ledger::{Location, PlaneKind};
use crate::lower_tier::{Reach, Wait};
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
                self.pools.learn_from_key(pool, event.key);
                self.pool_store(Wait { pool, tier, group: event.key.group, since: now }, hashes);
                tally.pool_stored_blocks += hashes.len() as u64;
            }
            (PoolAction::Removed, Some(pool)) => {
                return Ok(self.pool_remove(pool, (tier, event.key.group), hashes, now));
            }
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
        self.forget_groups_if_unused();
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

    fn pool_store(&mut self, stored: Wait, hashes: &[EngineHash]) {
        let mut rest = Stretches::new(hashes);
        while let Some(next) = rest.next(&self.ledger, |hash, _| self.ledger.agreed(hash, |_| true)) {
            match next {
                Ok(span) => self.pool_hold(stored, span, stored.since),
                Err(hash) => self.pending.add(hash, stored),
            }
        }
        self.maintenance.count_additions(hashes.len());
    }

    /// A removal whose key names no group may be of any, so it takes them all.
    fn pool_remove(
        &mut self,
        pool: Owner,
        (tier, group): (Tier, Option<u8>),
        hashes: &[EngineHash],
        now: Time,
    ) -> usize {
        let chosen =
            |on: Tier, of: Option<u8>| on == tier && of.zip(group).is_none_or(|(held, named)| held == named);
        let mut found = 0;
        if !self.pending.is_empty() {
            let is_removed = |wait: &Wait| wait.pool == pool && chosen(wait.tier, wait.group);
            found += hashes.iter().filter(|&&hash| self.pending.remove(hash, is_removed)).count();
        }
        if group.is_none() && !self.announced_groups.is_empty() {
            for &hash in hashes {
                self.announced_groups.forget(hash);
            }
        }
        let mut rest = Stretches::new(hashes);
        while let Some(next) =
            rest.next(&self.ledger, |hash, likely| self.ledger.known_near(pool, hash, likely))
        {
            found += next.map_or(0, |span| {
                bits::count(self.ledger.evict(pool, span, |at| chosen(at.tier, at.group), None, now))
            });
        }
        self.maintenance.count_additions(found);
        found
    }

    /// An engine has written a block for this group, which a pool without keys cannot say itself.
    pub(super) fn add_announced_group(&mut self, hash: EngineHash, group: u8, now: Time) {
        self.announced_groups.add(hash, group, now);
        let Some(known) = self.ledger.agreed(hash, Owner::is_pool) else { return };
        let is_keyless = |owner, kind: &PlaneKind| {
            kind.location().is_some() && self.pools.get(owner).is_some_and(|backend| !backend.names_groups)
        };
        for hold in self.ledger.all_holds(known.slot.span(), is_keyless) {
            let PlaneKind::Cache(location) = self.ledger.plane(hold.holder).kind else { continue };
            let named = PlaneKind::Cache(Location { group: Some(group), ..location });
            let heir = self.ledger.holder(hold.holder.owner(), named);
            if location.group.is_none() {
                self.ledger.transfer(&hold, heir, hold.stamp);
            } else {
                self.ledger.add(heir, hold.span(), hold.stamp);
            }
        }
    }

    /// Gives newly placed blocks to the pools that waited for them.
    pub(super) fn join_pools(&mut self, span: Span, now: Time) {
        if self.pending.is_empty() {
            return;
        }
        let mut joins: SmallVec<(Wait, u64), 2> = SmallVec::new();
        for slot in self.ledger.tree().uncontested(span).slots() {
            let waits = self.pending.take(self.ledger.tree().hash(slot));
            for wait in waits.iter().filter(|wait| now.saturating_sub(wait.since) < self.config.pending_ttl) {
                let place = |wait: &Wait| (wait.pool, wait.tier, wait.group);
                match joins.iter_mut().find(|(other, _)| place(other) == place(wait)) {
                    Some((_, mask)) => *mask |= slot.span().mask,
                    None => joins.push((*wait, slot.span().mask)),
                }
            }
        }
        for (wait, mask) in joins {
            self.pool_hold(wait, span.within(mask), now);
        }
    }

    fn pool_hold(&mut self, Wait { pool, tier, group, .. }: Wait, span: Span, now: Time) {
        let Some(stream) = self.pools.get(pool).map(|backend| backend.stream) else { return };
        let mut by_group: SmallVec<(Option<u8>, Span), 2> = SmallVec::new();
        let mut unannounced = span;
        if group.is_none() && !self.announced_groups.is_empty() {
            for slot in span.slots() {
                for &announced in self.announced_groups.of(self.ledger.tree().hash(slot)) {
                    by_group.push((Some(announced), slot.span()));
                    unannounced.mask &= !slot.span().mask;
                }
            }
        }
        by_group.push((group, unannounced));
        for (group, span) in by_group {
            let holder = self.ledger.holder(pool, PlaneKind::Cache(Location::new(stream, tier, group)));
            self.ledger.add(holder, span, now);
        }
        *self.joined.entry(stream).or_default() += bits::count(span.mask) as u64;
        self.revive_ancestors(pool, span, now);
    }

    /// Connectors skip blocks that the pool has, so a store is a sign of life of the attention blocks before
    /// it. It says nothing of earlier window blocks and Mamba states, which the prompt does not need.
    fn revive_ancestors(&mut self, pool: Owner, of: Span, now: Time) {
        let mut end = self.ledger.tree().parent(self.ledger.tree().position(of.last()));
        let own_run = self.ledger.tree().run_of(of.lane);
        loop {
            let Some(segment) = self.ledger.tree().ascend(end).next() else { return };
            end = self.ledger.tree().above(segment.run);
            let is_attention =
                |at: &Location| at.group.is_none_or(|group| !self.sparse_groups.contains(&group));
            let before = bits::below(segment.len);
            let holds = self
                .ledger
                .run_holds(pool, segment.run, before, |kind| kind.location().is_some_and(is_attention));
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
            // Another store in this very millisecond has already revived everything further up.
            if was_fresh && segment.run != own_run {
                return;
            }
        }
    }
}
