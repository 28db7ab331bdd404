//! Counts for people and for metrics.

use std::collections::BTreeMap;

use serde::Serialize;

use super::ModelIndex;
use crate::ledger::{Account, Plane, PlaneKind, Remembered};
use crate::lower_tier::Audience;
use crate::tree::Owner;
use crate::types::event::{StreamId, Tier};

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct TierCounts {
    pub npu: usize,
    pub cpu: usize,
    pub disk: usize,
}

/// What one registration holds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Holdings {
    pub blocks: TierCounts,
    pub unconfirmed_blocks: usize,
    pub waiting_blocks: usize,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct ModelCounts {
    pub workers: usize,
    pub holders: usize,
    pub blocks: TierCounts,
    pub announced_blocks: usize,
    pub remembered_blocks: usize,
    pub pending_pool_blocks: usize,
    pub waiting_blocks: usize,
    pub tables: BTreeMap<&'static str, usize>,
}

impl TierCounts {
    /// Returns on how many tiers the account has blocks.
    fn add(&mut self, account: &Account) -> usize {
        let totals = [(Tier::Npu, &mut self.npu), (Tier::Cpu, &mut self.cpu), (Tier::Disk, &mut self.disk)];
        let mut tiers = 0;
        for (tier, total) in totals {
            let blocks = account.blocks(|plane| plane.shown == Some(tier));
            *total += blocks;
            tiers += usize::from(blocks > 0);
        }
        tiers
    }
}

impl ModelIndex {
    pub fn status(&self) -> ModelCounts {
        let mut status = ModelCounts { pending_pool_blocks: self.pending.len(), ..ModelCounts::default() };
        let (mut held, mut notes, mut copies, mut awaited) = (0, 0, 0, 0);
        for (_, account) in self.ledger.accounts() {
            status.holders += status.blocks.add(account);
            status.announced_blocks +=
                account.blocks(|plane| plane.kind == PlaneKind::Remembered(Remembered::Announced));
            status.remembered_blocks += account.blocks(|plane| {
                matches!(plane.kind, PlaneKind::Remembered(Remembered::Evicted) | PlaneKind::Cleared(_))
            });
            held += account.blocks(|_| true);
            notes += Remembered::ALL.map(|why| account.memory(why).blocks()).iter().sum::<usize>();
            copies += account.planes.iter().map(|plane| plane.copies.iter().count()).sum::<usize>();
        }
        for (_, worker) in self.workers.iter() {
            status.workers += 1;
            status.waiting_blocks += worker.waiting.len();
            awaited += worker.waiting.awaited_parents();
        }
        status.tables.extend(self.ledger.tree().sizes());
        status.tables.extend([
            ("holds", held),
            ("notes", notes),
            ("copies", copies),
            ("waiting", status.waiting_blocks),
            ("awaited_parents", awaited),
            ("pending", self.pending.len()),
            ("pool_backends", self.pools.len()),
        ]);
        status
    }

    /// Adds what a worker, if there is one, and the pools on these streams hold.
    pub fn add_holdings(&self, holdings: &mut Holdings, worker: Option<Owner>, pool_streams: &[StreamId]) {
        for owner in pool_streams.iter().flat_map(|&stream| self.pools.of_stream(stream)).chain(worker) {
            let account = self.ledger.account(owner);
            holdings.blocks.add(account);
            let is_unconfirmed = |plane: &Plane| plane.kind.location().is_some() && plane.shown.is_none();
            holdings.unconfirmed_blocks += account.blocks(is_unconfirmed);
        }
        holdings.waiting_blocks += worker.map_or(0, |owner| self.workers[owner].waiting.len());
    }

    pub fn joined_blocks(&self, stream: StreamId) -> u64 {
        self.joined.get(&stream).copied().unwrap_or_default()
    }

    /// Whether some group of the worker may lack blocks that its match counts.
    pub fn is_upper_bound(&self, owner: Owner) -> bool {
        let worker = &self.workers[owner];
        let reaches =
            |audience| audience == Audience::Shared || worker.audiences().any(|own| own == audience);
        let reaches_a_pool = || self.pools.iter().any(|(_, backend)| backend.audience().is_some_and(reaches));
        worker.groups.skips_any() || worker.groups.followed().count() > 1 && reaches_a_pool()
    }
}
