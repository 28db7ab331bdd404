//! Counts for people and for metrics.

use std::collections::BTreeMap;

use serde::Serialize;

use super::ModelIndex;
use crate::ledger::{Account, Plane, PlaneKind, Remembered};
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

/// Why a worker's answers may be lower or higher than its engine's hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// Its own lower tiers may not have outlived a clear, and do not count.
    ClearedTiers,
    /// The size of its offloaded chunks is not proven yet, and they do not count.
    ChunkSize,
    /// A cache group's blocks do not line up with full attention's, and nothing counts.
    GroupSize,
    /// Its repeats look like stores, so some true copies go uncounted.
    FullReports,
    /// A tier of its own announces no removals, so its blocks count until they age.
    SilentTier,
    /// An older drafter also needs the fine block after a hit, which cannot be checked.
    DrafterWindows,
}

/// What a worker's events have revealed of its engine.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Learned {
    pub older_drafter: bool,
    /// In tokens, if hits may end inside a block.
    pub tail_size: Option<u32>,
    /// In tokens, if its own lower tiers hold several blocks as one.
    pub chunk_size: Option<usize>,
    pub doubts: Vec<Doubt>,
    /// Whether one of the doubts can make an answer too high.
    pub upper_bound: bool,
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
            ("announced_groups", self.announced_groups.len()),
            ("fine_blocks", self.fine_blocks.len()),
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

    pub fn learned(&self, owner: Owner) -> Learned {
        let worker = &self.workers[owner];
        let (groups, chunk) = (&worker.groups, worker.own_tiers.chunk());
        let is_silent = self.silent_lifetime(owner).is_some();
        let is_unchecked = worker.gives_back() && groups.has_finer_window();
        let doubts = [
            (Doubt::ClearedTiers, self.doubts_cleared_tiers(owner)),
            (Doubt::ChunkSize, chunk.is_none()),
            (Doubt::GroupSize, groups.has_odd_group()),
            (Doubt::FullReports, worker.habits.full_reports),
            (Doubt::SilentTier, is_silent),
            (Doubt::DrafterWindows, is_unchecked),
        ];
        Learned {
            older_drafter: worker.gives_back(),
            tail_size: groups.tail_size(),
            chunk_size: chunk
                .filter(|&blocks| blocks > 1)
                .map(|blocks| blocks * groups.shape.block_size as usize),
            doubts: doubts.into_iter().filter_map(|(doubt, holds)| holds.then_some(doubt)).collect(),
            // Files stay until someone deletes them, but LMCache evicts as a matter of course.
            upper_bound: is_unchecked || is_silent && worker.own_tiers.foreign_chunk > 0,
        }
    }
}
