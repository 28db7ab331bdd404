//! A model's workers, and the order in which answers list them.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::groups::Groups;
use super::habits::Habits;
use crate::lower_tier::{Audience, OwnTiers, Waiting};
use crate::tree::Owner;
use crate::types::hash::Shape;
use crate::types::host::Host;
use crate::types::matches::WorkerList;

/// Whose cache an engine's CPU and disk stores are about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Offload {
    /// The spelling of the medium tells.
    #[default]
    Auto,
    Own,
    Pool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Options {
    /// A clear is known to empty the engine's own lower tiers too, so they are not even kept in doubt.
    pub sglang: bool,
    pub count_copies: bool,
    pub offload: Offload,
    /// Lower-tier blocks that name no group serve windows and Mamba too.
    pub restores_all_groups: bool,
    /// Whether the engine gives back the last block of each hit; learned from the events if not stated.
    #[serde(default)]
    pub older_drafter: Option<bool>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            sglang: false,
            count_copies: true,
            offload: Offload::Auto,
            restores_all_groups: false,
            older_drafter: None,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Worker {
    pub(super) member: u64,
    instance: Box<str>,
    rank: u32,
    pub(super) host: Option<Host>,
    pub(super) options: Options,
    pub(super) groups: Groups,
    pub(super) waiting: Waiting,
    #[serde(default)]
    pub(super) habits: Habits,
    #[serde(default)]
    pub(super) own_tiers: OwnTiers,
}

impl Worker {
    pub fn new(member: u64, instance: &str, rank: u32, block_size: u32) -> Self {
        let (host, options, waiting, habits, own_tiers) = Default::default();
        Self {
            member,
            instance: instance.into(),
            rank,
            host,
            options,
            groups: Groups::new(block_size),
            waiting,
            habits,
            own_tiers,
        }
    }

    /// Whether the engine is an older drafter. One that hashes the tokens after a block has no need to be.
    #[inline]
    pub(super) fn gives_back(&self) -> bool {
        self.options.older_drafter.unwrap_or(self.habits.gives_back()) && self.groups.shape.overlap() == 0
    }

    /// The pools that count towards its match.
    pub(super) fn audiences(&self) -> impl Iterator<Item = Audience> {
        self.host.map(Audience::Host).into_iter().chain([Audience::Member(self.member)])
    }
}

/// By owner.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Workers(Vec<Option<Worker>>);

impl Workers {
    /// Every worker's index is below this.
    pub fn bound(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, owner: Owner) -> Option<&Worker> {
        self.0.get(owner.number())?.as_ref()
    }

    pub fn set(&mut self, owner: Owner, worker: Option<Worker>) {
        self.0.resize_with(self.bound().max(owner.index() + 1), || None);
        self.0[owner.index()] = worker;
    }

    pub fn iter(&self) -> impl Iterator<Item = (Owner, &Worker)> {
        self.0.iter().enumerate().filter_map(|(at, worker)| Some((Owner::new(false, at), worker.as_ref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Owner, &mut Worker)> {
        self.0
            .iter_mut()
            .enumerate()
            .filter_map(|(at, worker)| Some((Owner::new(false, at), worker.as_mut()?)))
    }
}

impl Index<Owner> for Workers {
    type Output = Worker;

    fn index(&self, owner: Owner) -> &Worker {
        self.get(owner).expect("an owner in use is a worker")
    }
}

impl IndexMut<Owner> for Workers {
    fn index_mut(&mut self, owner: Owner) -> &mut Worker {
        self.0[owner.index()].as_mut().expect("an owner in use is a worker")
    }
}

/// What queries need to know of the workers; made again after they change.
pub(super) struct WorkerOrder {
    pub worker_list: Arc<WorkerList>,
    /// By seat: the worker, and which of the shapes it has.
    pub seats: Vec<(Owner, u32)>,
    pub shapes: Vec<Shape>,
    /// The units in which hits may end inside a block.
    pub tail_shapes: Vec<Shape>,
    pub older_drafters: Vec<Owner>,
    pub any_hybrid: bool,
}

impl WorkerOrder {
    pub fn new(workers: &Workers) -> Self {
        let mut in_order: Vec<_> = workers.iter().collect();
        in_order.sort_unstable_by_key(|(_, worker)| (&worker.instance, worker.rank));
        let (mut seats, mut shapes, mut tail_shapes) = (Vec::new(), Vec::new(), Vec::new());
        for (owner, worker) in &in_order {
            let shape = shapes.iter().position(|&shape| shape == worker.groups.shape).unwrap_or_else(|| {
                shapes.push(worker.groups.shape);
                shapes.len() - 1
            });
            seats.push((*owner, shape as u32));
            let unit =
                worker.groups.tail_size().map(|block_size| Shape { block_size, ..worker.groups.shape });
            tail_shapes.extend(unit.filter(|unit| !tail_shapes.contains(unit)));
        }
        let older_drafters =
            workers.iter().filter(|(_, worker)| worker.gives_back()).map(|(owner, _)| owner).collect();
        let any_hybrid = in_order.iter().any(|(_, worker)| worker.groups.sole().is_none());
        let worker_list =
            WorkerList::new(in_order.iter().map(|(_, worker)| (&*worker.instance, worker.rank)));
        Self { worker_list: Arc::new(worker_list), seats, shapes, tail_shapes, older_drafters, any_hybrid }
    }
}
