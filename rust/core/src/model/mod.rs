//! One model's index: its workers, its pools and the tree that they share.
//!
//! Events come in through `store`, `remove`, `clears` and `pool_events`. A query goes out through `matching`,
//! which applies the rule in `resume`. What the rule needs to know of an engine is learned from its events, in
//! `groups`, `habits` and `offload`.

mod clashes;
mod clears;
mod fine_blocks;
mod groups;
mod habits;
mod maintenance;
mod matching;
mod offload;
mod path;
mod pool_events;
mod recovery;
mod remove;
mod resume;
mod snapshot;
mod status;
mod store;
mod tails;
#[cfg(test)]
mod tests;
mod view;
mod workers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use serde::Serialize;

use self::fine_blocks::FineBlocks;
use self::maintenance::Maintenance;
pub use self::snapshot::ModelSnapshot;
pub use self::status::{Holdings, Learned, ModelCounts};
pub use self::workers::{Offload, Options};
use self::workers::{Worker, WorkerOrder, Workers};
use crate::config::{Config, Time};
use crate::ledger::{Ledger, PlaneKind};
use crate::lower_tier::{AnnouncedGroups, Pending, Pools, Waiting};
use crate::tree::{Owner, Span, Stage};
use crate::types::event::{
    Attention, Batch, EngineEvent, Event, Medium, PoolEvent, Remove, Skip, StreamId, Tier,
};
use crate::types::hash::Shape;
use crate::types::host::Host;

/// More requests for memory than this are not in flight at once anyway.
const PREFETCHED_EVENTS: usize = 16;

/// Where events come from, and when.
#[derive(Clone, Copy)]
pub struct Source {
    pub owner: Owner,
    pub stream: StreamId,
    /// The tier of an event that names none.
    pub tier: Tier,
    /// No batch is missing since the publisher started or cleared its cache.
    pub complete: bool,
    /// An earlier event of this batch was a clear.
    pub just_cleared: bool,
    pub now: Time,
}

/// What became of a stream's events.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Tally {
    pub skipped: BTreeMap<Skip, u64>,
    pub stored_blocks: u64,
    pub orphan_blocks: u64,
    pub salted_stores: u64,
    pub pool_stored_blocks: u64,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        other.skipped.iter().for_each(|(&reason, &count)| self.skip(reason, count as usize));
        self.stored_blocks += other.stored_blocks;
        self.orphan_blocks += other.orphan_blocks;
        self.salted_stores += other.salted_stores;
        self.pool_stored_blocks += other.pool_stored_blocks;
    }

    pub fn skip(&mut self, reason: Skip, count: usize) {
        if count > 0 {
            *self.skipped.entry(reason).or_default() += count as u64;
        }
    }
}

/// Aligned, so that its first fields share no cache line with the lock, which every query writes to.
#[derive(Default)]
#[repr(align(64))]
pub struct ModelIndex {
    config: Config,
    ledger: Ledger,
    workers: Workers,
    pub pools: Pools,
    pending: Pending,
    announced_groups: AnnouncedGroups,
    fine_blocks: FineBlocks,
    /// The numbers that any worker has given to a window or Mamba group.
    sparse_groups: BTreeSet<u8>,
    /// Pool blocks that met their engine event, by the pool's stream.
    joined: BTreeMap<StreamId, u64>,
    has_lower_tier: bool,
    worker_order: OnceLock<WorkerOrder>,
    maintenance: Maintenance,
    /// Kept between stores, to save an allocation.
    spare_spans: Vec<Span>,
}

impl ModelIndex {
    pub fn new(config: Config) -> Self {
        Self { config, ..Self::default() }
    }

    pub fn add_worker(&mut self, member: u64, instance: &str, rank: u32, block_size: u32) -> Option<Owner> {
        let owner = self.ledger.open(false)?;
        self.workers.set(owner, Some(Worker::new(member, instance, rank, block_size)));
        self.worker_order.take();
        Some(owner)
    }

    pub fn remove_worker(&mut self, owner: Owner) {
        self.workers.set(owner, None);
        self.ledger.close(owner);
        self.worker_order.take();
        self.forget_groups_if_unused();
    }

    /// The next workers under this model's name may serve other weights.
    fn forget_groups_if_unused(&mut self) {
        if self.pools.len() == 0 && self.workers.iter().next().is_none() {
            self.sparse_groups.clear();
        }
    }

    pub fn configure(&mut self, owner: Owner, options: Options, host: Option<Host>) {
        let worker = &mut self.workers[owner];
        (worker.options, worker.host) = (options, host);
        self.worker_order.take();
    }

    fn worker_order(&self) -> &WorkerOrder {
        self.worker_order.get_or_init(|| WorkerOrder::new(&self.workers))
    }

    /// The ways in which a prompt must be cut and hashed for the workers.
    pub fn shapes(&self) -> impl Iterator<Item = Shape> {
        let order = self.worker_order();
        order
            .shapes
            .iter()
            .chain(order.tail_shapes.iter().filter(|unit| !order.shapes.contains(unit)))
            .copied()
    }

    pub fn shape(&self, owner: Owner) -> Shape {
        self.workers[owner].groups.shape
    }

    /// Learns from a whole batch before any of it is applied, since a group's store may precede the one that
    /// places it. Returns whether blocks of another shape had to be dropped.
    pub fn learn(&mut self, source: &Source, batch: &Batch) -> bool {
        let on_device = batch.stores().filter(|store| source.tier_of(store.medium) == Tier::Npu);
        let groups = &mut self.workers[source.owner].groups;
        let earlier = groups.shape;
        let dropped = groups.learn(on_device) && self.adopt_groups(source.owner, earlier);
        self.watch_for_drafter(source, batch);
        dropped
    }

    fn note_sparse_groups(&mut self, owner: Owner) {
        let sparse =
            self.workers[owner].groups.followed().filter(|(group, _)| group.attention != Attention::Full);
        self.sparse_groups.extend(sparse.map(|(group, _)| group.index));
    }

    /// Returns whether the worker had blocks that mean nothing in its new shape.
    fn adopt_groups(&mut self, owner: Owner, earlier: Shape) -> bool {
        self.worker_order.take();
        self.note_sparse_groups(owner);
        let worker = &mut self.workers[owner];
        if worker.groups.shape == earlier {
            return false;
        }
        worker.own_tiers.forget_chunks();
        if worker.groups.grew_out_of(earlier) {
            return false;
        }
        let had_blocks = self.ledger.account(owner).blocks(|plane| plane.kind.location().is_some()) > 0;
        self.ledger.recast(owner, |_| PlaneKind::Retired);
        self.workers[owner].waiting = Waiting::default();
        had_blocks
    }

    /// Asks for memory that the first events of a batch will need.
    pub fn prefetch(&self, batch: &Batch, stage: Stage) {
        let tree = self.ledger.tree();
        for event in batch.events.iter().take(PREFETCHED_EVENTS) {
            match event {
                Event::Engine(EngineEvent::Store(store)) => {
                    store.parent.into_iter().for_each(|parent| tree.prefetch_block(parent, stage));
                    batch.hashes[store.hashes.clone()]
                        .iter()
                        .take(1)
                        .for_each(|&hash| tree.prefetch_new(hash, stage));
                }
                Event::Engine(EngineEvent::Remove(Remove { hashes, .. }))
                | Event::Pool(PoolEvent { hashes, .. }) => {
                    batch.hashes[hashes.clone()]
                        .iter()
                        .take(1)
                        .for_each(|&hash| tree.prefetch_block(hash, stage));
                }
                Event::Engine(EngineEvent::Clear(_)) => {}
            }
        }
    }

    /// `following` are the batch's later events.
    pub fn apply(
        &mut self,
        source: &Source,
        (event, following): (&EngineEvent, &[Event]),
        batch: &Batch,
        tally: &mut Tally,
    ) -> Result<(), Skip> {
        match event {
            EngineEvent::Store(store) => self.store(source, (store, following), batch, tally),
            EngineEvent::Remove(remove) => {
                self.remove(source, remove, &batch.hashes[remove.hashes.clone()], tally)
            }
            EngineEvent::Clear(medium) => {
                self.clear(source, source.tier_of(*medium));
                Ok(())
            }
        }
    }

    /// Forgets every block and pool, and keeps the workers.
    pub fn reset(&mut self) {
        self.ledger.reset();
        for (owner, _) in std::mem::take(&mut self.pools).iter() {
            self.ledger.close(owner);
        }
        self.workers.iter_mut().for_each(|(_, worker)| worker.waiting = Waiting::default());
        (self.announced_groups, self.fine_blocks) = Default::default();
        (self.pending, self.maintenance, self.worker_order, self.spare_spans) = Default::default();
    }
}

impl Source {
    pub fn tier_of(&self, medium: Option<Medium>) -> Tier {
        medium.map_or(self.tier, |medium| medium.tier)
    }
}
