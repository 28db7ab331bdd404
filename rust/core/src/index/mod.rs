//! Every model's index, and the registrations and streams that carry their events.
//!
//! Writers take the directory's mutex and then a model's write lock, which they hand to waiting readers
//! about every thousand blocks. Queries take only read locks, and hash outside them.

mod answer;
mod ingest;
mod members;
mod snapshot;
mod stats;
mod status;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard, RwLock, RwLockWriteGuard};
use serde::{Deserialize, Serialize};

pub use self::answer::Reply;
pub use self::ingest::{Mark, Notice};
pub use self::members::{MemberRole, MemberSpec};
pub use self::snapshot::{Restored, seal};
pub use self::stats::{QueryStats, Stopwatch};
pub use self::status::{MemberStatus, ModelStatus, StreamStatus};
use crate::config::{Config, Time};
use crate::model::{ModelIndex, Options, Tally};
use crate::tree::Owner;
use crate::types::event::{Skip, StreamId, Tier};
use crate::types::host::Host;
use crate::wire::BatchDecoder;

/// One registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MemberId(pub u64);

#[derive(Clone, Serialize, Deserialize)]
struct Member {
    spec: MemberSpec,
    options: Options,
    /// None for a pool.
    worker: Option<Owner>,
    #[serde(rename = "feeds")]
    streams: Vec<StreamId>,
    /// None only while a snapshot is being read.
    #[serde(skip)]
    model: Option<Arc<Model>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stream {
    member: MemberId,
    host: Option<Host>,
    tier: Tier,
    /// A cell, because a panic on one stream sets it on all streams of the model.
    has_gap: Cell<bool>,
    /// The first batch had number 1. An engine counts from 0, so it has lost a batch; a pool has not.
    began_at_one: bool,
    away: bool,
    #[serde(skip)]
    counts: Counts,
}

#[derive(Clone, Default)]
struct Counts {
    batches: u64,
    engine_events: u64,
    pool_events: u64,
    tally: Tally,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Directory {
    members: HashMap<MemberId, Member>,
    #[serde(rename = "feeds")]
    streams: HashMap<StreamId, Stream>,
    /// Members and streams are numbered from 1, and no number is used twice.
    last_id: u64,
}

struct Model {
    index: RwLock<ModelIndex>,
    /// Changed under the directory's mutex, like `workers`.
    members: AtomicUsize,
    workers: AtomicUsize,
    queries: AtomicU64,
    salted_queries: AtomicU64,
    hit_queries: AtomicU64,
}

/// By tenant, then by name.
type Models = BTreeMap<String, BTreeMap<String, Arc<Model>>>;

pub struct Index {
    config: Config,
    decoder: Mutex<BatchDecoder>,
    directory: Mutex<Directory>,
    models: RwLock<Models>,
    stats: Mutex<QueryStats>,
}

impl Model {
    fn new(index: ModelIndex) -> Arc<Self> {
        let (members, workers, queries, salted_queries, hit_queries) = Default::default();
        Arc::new(Self { index: RwLock::new(index), members, workers, queries, salted_queries, hit_queries })
    }
}

impl Index {
    pub fn new(config: Config) -> Self {
        let decoder = Mutex::new(BatchDecoder::new(config));
        Self {
            config,
            decoder,
            directory: Mutex::default(),
            models: RwLock::default(),
            stats: Mutex::default(),
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    fn model(&self, tenant: &str, name: &str) -> Option<Arc<Model>> {
        self.models.read().get(tenant)?.get(name).cloned()
    }

    /// (tenant, name, model)
    fn all_models(&self) -> Vec<(String, String, Arc<Model>)> {
        let of_tenant = |(tenant, models): (&String, &BTreeMap<String, Arc<Model>>)| {
            models
                .iter()
                .map(|(name, model)| (tenant.clone(), name.clone(), model.clone()))
                .collect::<Vec<_>>()
        };
        self.models.read().iter().flat_map(of_tenant).collect()
    }

    /// Expires and sweeps what is due, and drops models that nothing needs. No lock is held while `pause`
    /// is called between two slices.
    pub fn maintain(&self, now: Time, mut pause: impl FnMut()) {
        for (tenant, name, model) in self.all_models() {
            loop {
                let directory = self.directory.lock();
                let has_more = directory.change(&model, |index| index.maintain(now));
                if has_more != Ok(true) {
                    self.drop_if_unused(&tenant, &name);
                    break;
                }
                MutexGuard::unlock_fair(directory);
                pause();
            }
        }
    }
}

impl Directory {
    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// The one way to write to a model, so the caller holds the directory's mutex.
    ///
    /// These locks do not poison. A change that panics therefore empties the model, since no answer is
    /// better than a wrong one.
    fn change<T>(
        &self,
        model: &Model,
        change: impl FnOnce(&mut RwLockWriteGuard<ModelIndex>) -> T,
    ) -> Result<T, Skip> {
        let mut index = model.index.write();
        let result = catch_unwind(AssertUnwindSafe(|| change(&mut index)));
        if result.is_err() {
            self.empty(model, &mut index);
        }
        RwLockWriteGuard::unlock_fair(index);
        result.map_err(|_| Skip::InternalError)
    }

    /// Drops a model's blocks, and marks every stream that may have carried some as incomplete.
    fn empty(&self, model: &Model, index: &mut ModelIndex) {
        let own = self.members.values().filter(|member| std::ptr::eq(member.model(), model));
        let of_pools = index.pools.iter().map(|(_, backend)| &backend.stream);
        for id in own.flat_map(|member| &member.streams).chain(of_pools) {
            if let Some(stream) = self.streams.get(id) {
                stream.has_gap.set(true);
            }
        }
        index.reset();
    }
}

impl Member {
    fn model(&self) -> &Model {
        self.model.as_ref().expect("a member is linked to its model")
    }
}

impl Stream {
    fn is_complete_for_engine(&self) -> bool {
        !self.has_gap.get() && !self.began_at_one
    }
}
