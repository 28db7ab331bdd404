//! Lifetimes, caps and the sweep, in slices short enough for queries to slip between them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashSet;

use super::ModelIndex;
use crate::bits;
use crate::config::{SLICE_BLOCKS, Time};
use crate::ledger::{Holds, PlaneKind, Remembered};
use crate::tree::{Hold, Owner, RunId};
use crate::types::event::Tier;

/// Blocks that age are checked this often in a lifetime, which bounds the error of an expiry.
pub(super) const SWEEPS_PER_LIFETIME: Time = 32;

#[derive(Default)]
pub struct Maintenance {
    /// How many more blocks may come to wait or be remembered before the cap is checked again.
    allowance: usize,
    sweep: Option<Sweep>,
    last_sweep: Time,
    /// The next worker whose waiting blocks are checked.
    next_worker: Option<usize>,
    last_waiting_check: Time,
}

struct Sweep {
    next_run: RunId,
    /// Pool blocks stamped before this go for the cap's sake, and so many of those stamped just then.
    cap_stamp: Time,
    cap_ties: usize,
    /// Whether any worker has a tier that announces no removals.
    has_silent_tier: bool,
}

/// A line of waiting or remembered hashes, oldest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Queue {
    Cleared(Owner),
    Evicted(Owner),
    Announced(Owner),
    Waiting(Owner),
    Pending,
    AnnouncedGroups,
}

impl Maintenance {
    pub fn count_additions(&mut self, blocks: usize) {
        self.allowance = self.allowance.saturating_sub(blocks);
    }
}

impl ModelIndex {
    /// Does one slice of what is due, and returns whether more is.
    pub fn maintain(&mut self, now: Time) -> bool {
        if self.maintenance.sweep.is_some() {
            self.sweep_slice(now);
            return true;
        }
        self.expire_slice(now) || self.check_waiting_slice(now) || self.plan_sweep(now)
    }

    /// Applies the cap on waiting and remembered hashes, if enough have come to make that worthwhile.
    pub fn keep_within_cap(&mut self) {
        if self.maintenance.allowance > 0 {
            return;
        }
        let total: usize = self.queues().map(|queue| self.queue_state(queue).1).sum();
        let cap = self.config.max_waiting_hashes;
        // Counting visits every owner, so a full index is let go a thousandth over.
        self.maintenance.allowance = cap.saturating_sub(total).max(cap / 1024);
        let mut excess = total.saturating_sub(cap);
        if excess == 0 {
            return;
        }
        let head = |index: &Self, queue| Some(Reverse((index.queue_state(queue).0?, queue)));
        let mut heads: BinaryHeap<_> = self.queues().filter_map(|queue| head(self, queue)).collect();
        while let Some(Reverse((_, queue))) = heads.pop().filter(|_| excess > 0) {
            excess = excess.saturating_sub(self.drop_oldest(queue));
            heads.extend(head(self, queue));
        }
    }

    fn queues(&self) -> impl Iterator<Item = Queue> {
        let owned = |(owner, _)| [Queue::Cleared(owner), Queue::Evicted(owner), Queue::Announced(owner)];
        let waiting = self.workers.iter().map(|(owner, _)| Queue::Waiting(owner));
        self.ledger.accounts().flat_map(owned).chain(waiting).chain([Queue::Pending, Queue::AnnouncedGroups])
    }

    /// The time of its oldest entry, and its length.
    fn queue_state(&self, queue: Queue) -> (Option<Time>, usize) {
        let memory = |owner, why| {
            let memory = self.ledger.account(owner).memory(why);
            (memory.oldest(), memory.blocks())
        };
        match queue {
            Queue::Cleared(owner) => {
                self.ledger.account(owner).planes.iter().fold((None, 0), |state, plane| match plane.kind {
                    PlaneKind::Cleared(at) => (Some(at), state.1 + plane.blocks),
                    _ => state,
                })
            }
            Queue::Evicted(owner) => memory(owner, Remembered::Evicted),
            Queue::Announced(owner) => memory(owner, Remembered::Announced),
            Queue::Waiting(owner) => {
                (self.workers[owner].waiting.oldest(), self.workers[owner].waiting.len())
            }
            Queue::Pending => (self.pending.oldest(), self.pending.len()),
            Queue::AnnouncedGroups => (self.announced_groups.oldest(), self.announced_groups.len()),
        }
    }

    /// Returns by how much the queue shrank.
    fn drop_oldest(&mut self, queue: Queue) -> usize {
        let before = self.queue_state(queue).1;
        match queue {
            Queue::Cleared(owner) => {
                self.ledger.recast(owner, |plane| {
                    if let PlaneKind::Cleared(_) = plane.kind { PlaneKind::Retired } else { plane.kind }
                });
            }
            Queue::Evicted(owner) => self.ledger.forget_oldest(owner, Remembered::Evicted),
            Queue::Announced(owner) => self.ledger.forget_oldest(owner, Remembered::Announced),
            Queue::Waiting(owner) => self.workers[owner].waiting.drop_oldest(),
            Queue::Pending => self.pending.drop_oldest(),
            Queue::AnnouncedGroups => self.announced_groups.drop_oldest(),
        }
        before - self.queue_state(queue).1
    }

    fn is_overdue(&self, queue: Queue, now: Time) -> bool {
        let lifetime = match queue {
            Queue::Cleared(_) | Queue::Evicted(_) => self.config.content_ttl,
            Queue::Announced(_) | Queue::AnnouncedGroups => self.config.offload_ttl,
            Queue::Pending => self.config.pending_ttl,
            // A waiting block that is held lasts until its removal.
            Queue::Waiting(_) => return false,
        };
        self.queue_state(queue).0.is_some_and(|at| now.saturating_sub(at) >= lifetime)
    }

    fn expire_slice(&mut self, now: Time) -> bool {
        let overdue: Vec<_> =
            self.queues().filter(|&queue| self.is_overdue(queue, now)).take(SLICE_BLOCKS).collect();
        let mut done = 0;
        for &queue in &overdue {
            while done < SLICE_BLOCKS && self.is_overdue(queue, now) {
                done += self.drop_oldest(queue).max(1);
            }
        }
        !overdue.is_empty()
    }

    fn check_waiting_slice(&mut self, now: Time) -> bool {
        let interval =
            self.config.maintenance_interval.min(self.config.content_ttl).min(self.config.offload_ttl);
        if self.maintenance.next_worker.is_none()
            && now.abs_diff(self.maintenance.last_waiting_check) >= interval.max(1)
        {
            (self.maintenance.next_worker, self.maintenance.last_waiting_check) = (Some(0), now);
        }
        let Some(first) = self.maintenance.next_worker.take() else { return false };
        let mut done = 0;
        for (owner, worker) in self.workers.iter_mut().skip_while(|(owner, _)| owner.index() < first) {
            if done >= SLICE_BLOCKS {
                self.maintenance.next_worker = Some(owner.index());
                return true;
            }
            done += worker.waiting.len() + worker.own_tiers.inner_units.len();
            worker.waiting.expire(now, &self.config);
            worker.own_tiers.inner_units.retain(|&hash| self.ledger.known_to(owner, hash).is_some());
        }
        self.close_empty_backends();
        self.fine_blocks.expire(self.ledger.tree());
        true
    }

    fn close_empty_backends(&mut self) {
        let is_empty =
            |&pool: &Owner| self.ledger.account(pool).blocks(|plane| plane.kind != PlaneKind::Retired) == 0;
        let mut empty: HashSet<_> = self.pools.iter().map(|(pool, _)| pool).filter(is_empty).collect();
        for wait in self.pending.waits() {
            if empty.is_empty() {
                return;
            }
            empty.remove(&wait.pool);
        }
        for pool in empty {
            self.pools.remove(pool);
            self.ledger.close(pool);
        }
    }

    /// Starts a sweep if one is due.
    fn plan_sweep(&mut self, now: Time) -> bool {
        let (mut all, mut stale, mut pooled) = (0, 0, 0);
        for (owner, account) in self.ledger.accounts() {
            all += account.blocks(|_| true);
            stale += account.stale_blocks();
            pooled += account.blocks(|plane| owner.is_pool() && plane.kind.location().is_some());
        }
        let since = now.abs_diff(self.maintenance.last_sweep);
        let excess = pooled.saturating_sub(self.config.max_pool_blocks);
        let silent_lifetime = self.workers.iter().filter_map(|(owner, _)| self.silent_lifetime(owner)).min();
        let is_due = stale * 16 > all
            || stale > 0 && since >= self.config.maintenance_interval
            || pooled > 0 && since > self.config.pool_ttl / SWEEPS_PER_LIFETIME
            || silent_lifetime.is_some_and(|lifetime| since > lifetime / SWEEPS_PER_LIFETIME)
            || excess > 0 && since > 0;
        if is_due {
            let (cap_stamp, cap_ties) = self.oldest_pool_blocks(excess);
            self.maintenance.sweep =
                Some(Sweep { next_run: 0, cap_stamp, cap_ties, has_silent_tier: silent_lifetime.is_some() });
            self.maintenance.last_sweep = now;
        }
        is_due
    }

    fn pool_holds(&self, run: RunId) -> impl Iterator<Item = &Hold> {
        let pooled =
            self.ledger.tree().holds(run).iter().rev().take_while(|hold| hold.holder.owner().is_pool());
        pooled.filter(|hold| self.ledger.plane(hold.holder).kind.location().is_some())
    }

    /// The stamp before which fewer than `count` pool blocks lie, and how many more make up that count.
    fn oldest_pool_blocks(&self, mut count: usize) -> (Time, usize) {
        if count == 0 {
            return (0, 0);
        }
        let holds = (0..self.ledger.tree().run_bound()).flat_map(|run| self.pool_holds(run));
        let mut ages: BinaryHeap<_> =
            holds.map(|hold| Reverse((hold.stamp, bits::count(hold.mask)))).collect();
        let (mut stamp, mut ties) = (0, 0);
        while let Some(Reverse((at, blocks))) = ages.pop().filter(|_| count > 0) {
            ties = if at == stamp { ties } else { 0 } + blocks.min(count);
            (stamp, count) = (at, count.saturating_sub(blocks));
        }
        (stamp, ties)
    }

    fn sweep_slice(&mut self, now: Time) {
        let Some(mut sweep) = self.maintenance.sweep.take() else { return };
        let mut done = 0;
        while sweep.next_run < self.ledger.tree().run_bound() {
            if done >= SLICE_BLOCKS {
                self.maintenance.sweep = Some(sweep);
                return;
            }
            let run = sweep.next_run;
            done += 1 + self.ledger.tree().holds(run).len();
            done += self.ledger.sweep(run);
            done += self.age_pools(run, &mut sweep, now);
            if sweep.has_silent_tier {
                done += self.age_silent_tiers(run, now);
            }
            sweep.next_run += 1;
        }
        debug_assert!(self.ledger.counts_agree(), "each plane counts the blocks that its holds cover");
    }

    /// The shortest lifetime of the blocks that a worker has on tiers which announce no removals.
    pub(super) fn silent_lifetime(&self, owner: Owner) -> Option<Time> {
        let planes = self.ledger.account(owner).planes.iter().filter(|plane| plane.blocks > 0);
        planes
            .filter_map(|plane| self.workers[owner].own_tiers.lifetime(plane.kind.location()?, &self.config))
            .min()
    }

    /// A block on such a tier lives on while its engine's device has it, because the engine would write a
    /// missing one again. Returns how many blocks went.
    fn age_silent_tiers(&mut self, run: RunId, now: Time) -> usize {
        let lifetime_of = |hold: &Hold| {
            let location = self.ledger.plane(hold.holder).kind.location()?;
            Some((*hold, self.workers.get(hold.holder.owner())?.own_tiers.lifetime(location, &self.config)?))
        };
        let aging: Vec<_> = self.ledger.tree().holds(run).iter().filter_map(lifetime_of).collect();
        let mut dropped = 0;
        for (hold, lifetime) in aging {
            let is_on_device =
                |kind: &PlaneKind| kind.location().is_some_and(|at| at.tier == Tier::Npu && at.confirmed);
            let on_device = self.ledger.run_holds(hold.holder.owner(), run, hold.mask, is_on_device);
            // A block without a stamp is from a snapshot of an earlier release, and starts to age now.
            let alive = on_device
                .iter()
                .fold(if hold.stamp == 0 { hold.mask } else { 0 }, |mask, hold| mask | hold.mask);
            self.ledger.add(hold.holder, hold.span().within(alive), now);
            if now.saturating_sub(hold.stamp) >= lifetime {
                self.ledger.remove(hold.holder, hold.span().within(!alive));
                dropped += bits::count(hold.mask & !alive);
            }
        }
        dropped
    }

    /// Returns how many blocks went.
    fn age_pools(&mut self, run: RunId, sweep: &mut Sweep, now: Time) -> usize {
        let pooled: Holds = self.pool_holds(run).copied().collect();
        if pooled.is_empty() {
            return 0;
        }
        let is_on_device = |hold: &&Hold| self.ledger.plane(hold.holder).shown == Some(Tier::Npu);
        let on_device =
            self.ledger.tree().holds(run).iter().filter(is_on_device).fold(0, |mask, hold| mask | hold.mask);
        let mut dropped = 0;
        for hold in pooled {
            let mut gone = if now.saturating_sub(hold.stamp) >= self.config.pool_ttl {
                hold.mask & !on_device
            } else {
                0
            };
            if hold.stamp < sweep.cap_stamp {
                gone = hold.mask;
            }
            // Among equals the deepest go first, so that the rest stay reachable.
            while hold.stamp == sweep.cap_stamp && sweep.cap_ties > 0 && gone != hold.mask {
                gone |= 1 << (bits::end(hold.mask & !gone) - 1);
                sweep.cap_ties -= 1;
            }
            self.ledger.add(hold.holder, hold.span().within(on_device & !gone), now);
            self.ledger.remove(hold.holder, hold.span().within(gone));
            dropped += bits::count(gone);
        }
        dropped
    }
}
