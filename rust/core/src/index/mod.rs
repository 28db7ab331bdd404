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

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard, RwLock, RwLockWriteGuard};
use serde::{Deserialize, Serialize};

pub use self::answer::Reply;
pub use self::ingest::{Mark, Notice};
pub use self::members::{MemberRole, MemberSpec};
pub use self::snapshot::seal;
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
    #[serde(skip)]
    model: OnceLock<Arc<Model>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stream {
    member: MemberId,
    host: Option<Host>,
    tier: Tier,
    has_gap: bool,
    /// Which is a gap for an engine, whose numbers start at 0, and none for a pool.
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

    /// These locks do not poison, so a change that panics leaves an empty index instead of a wrong one.
    fn change<T>(&self, change: impl FnOnce(&mut RwLockWriteGuard<ModelIndex>) -> T) -> Result<T, Skip> {
        let mut index = self.index.write();
        let result = catch_unwind(AssertUnwindSafe(|| change(&mut index)));
        if result.is_err() {
            index.reset();
        }
        RwLockWriteGuard::unlock_fair(index);
        result.map_err(|_| Skip::InternalError)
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

    fn model_of<'a>(&self, Member { spec, model, .. }: &'a Member) -> &'a Arc<Model> {
        model.get_or_init(|| self.model(&spec.tenant, &spec.model).expect("a model outlives its members"))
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
                let mut directory = self.directory.lock();
                let has_more = model.change(|index| index.maintain(now));
                if has_more.is_err() {
                    directory.note_reset(&tenant, &name);
                }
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

    /// After a model's index was emptied, none of its streams is complete.
    fn note_reset(&mut self, tenant: &str, model: &str) {
        for member in
            self.members.values().filter(|member| member.spec.tenant == tenant && member.spec.model == model)
        {
            for id in &member.streams {
                self.streams.entry(*id).and_modify(|stream| stream.has_gap = true);
            }
        }
    }
}

impl Stream {
    fn is_complete_for_engine(&self) -> bool {
        !self.has_gap && !self.began_at_one
    }
}
