//! One worker's view of a prompt's path: which of its blocks each cache group has, and on which tier.

use smallvec::SmallVec;

use super::groups::{Group, Groups};
use super::path::{Path, PoolBlocks, Segment};
use super::{ModelIndex, Worker};
use crate::bits;
use crate::ledger::Plane;
use crate::lower_tier::{Audience, Backend};
use crate::tree::{Hold, Owner, Position, Scope, owned_by};
use crate::types::event::{Attention, Tier};
use crate::types::hash::EngineHash;

/// Where a lookup finds blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sources {
    Device,
    /// The engine's own CPU and disk tiers.
    Own,
    Pools,
    OwnAndPools,
}

impl Sources {
    pub fn tiers(self) -> &'static [Tier] {
        if self == Self::Device { &[Tier::Npu] } else { &[Tier::Cpu, Tier::Disk] }
    }

    fn has_pools(self) -> bool {
        matches!(self, Self::Pools | Self::OwnAndPools)
    }
}

pub struct WorkerView<'a> {
    pub index: &'a ModelIndex,
    pub path: &'a Path<'a>,
    pub owner: Owner,
    pub worker: &'a Worker,
    planes: &'a [Plane],
    /// The worker's only group, for models that are not hybrid.
    pub sole: Option<u8>,
    /// Whether the engine gives back the last block of a hit.
    pub gives_back: bool,
    /// What the pools in its reach have of the path.
    pub pools: SmallVec<&'a PoolBlocks, 3>,
    /// Whether those include the shared pool blocks.
    pub with_shared: bool,
}

impl<'a> WorkerView<'a> {
    #[inline]
    pub fn new(index: &'a ModelIndex, path: &'a Path<'a>, owner: Owner, worker: &'a Worker) -> Self {
        let planes = &index.ledger.account(owner).planes;
        let (sole, gives_back) = (worker.groups.sole(), worker.gives_back());
        Self {
            index,
            path,
            owner,
            worker,
            planes,
            sole,
            gives_back,
            pools: SmallVec::new(),
            with_shared: false,
        }
    }

    pub fn groups(&self) -> &'a Groups {
        &self.worker.groups
    }

    pub fn block_size(&self) -> usize {
        self.groups().shape.block_size as usize
    }

    /// Whether the worker has blocks on a CPU or disk tier of its own.
    pub fn offloads(&self) -> bool {
        self.planes.iter().any(|plane| plane.blocks > 0 && plane.shown.is_some_and(|tier| tier != Tier::Npu))
    }

    /// Whether blocks whose event named this group, or none, serve `group`.
    #[inline]
    fn serves(&self, named: Option<u8>, group: &Group) -> bool {
        match named {
            Some(index) => index == group.index,
            None => group.attention == Attention::Full || self.worker.options.restores_all_groups,
        }
    }

    #[inline]
    fn shows(&self, plane: &Plane, tier: Tier, group: &Group) -> bool {
        plane.shown == Some(tier) && plane.kind.location().is_some_and(|at| self.serves(at.group, group))
    }

    /// The blocks of a segment that a group has on one tier.
    #[inline(always)]
    #[expect(clippy::inline_always, reason = "it is the inner loop of every walk")]
    pub fn held_on(&self, segment: &Segment, tier: Tier, sources: Sources, group: &Group) -> u64 {
        let mut mask = 0;
        let holds = if sources == Sources::Pools { &[] } else { segment.holds_from(self.owner) };
        for hold in holds.iter().take_while(|hold| hold.holder.owner() == self.owner) {
            if self.shows(&self.planes[hold.holder.plane()], tier, group) {
                mask |= hold.mask;
            }
        }
        if sources.has_pools() {
            for row in
                self.pools.iter().flat_map(|pool| &pool.rows).filter(|row| self.serves(row.group, group))
            {
                mask |= row.mask(segment, tier);
            }
        }
        mask
    }

    /// The blocks of a segment that a group has on any tier of these sources.
    pub fn held(&self, segment: &Segment, sources: Sources, group: &Group) -> u64 {
        sources.tiers().iter().fold(0, |mask, &tier| mask | self.held_on(segment, tier, sources, group))
    }

    /// Whether a group has the block at a position off the path.
    pub fn holds_position(&self, at: Position, sources: Sources, group: &Group) -> bool {
        let holds = self.index.ledger.tree().holds(at.run());
        self.own_and_pools(holds)
            .any(|hold| bits::has(hold.mask, at.offset()) && self.counts(hold, sources, group))
    }

    pub fn holds_hash(&self, hash: EngineHash, sources: Sources, group: &Group) -> bool {
        let tree = self.index.ledger.tree();
        tree.find(hash, Scope::SHARED)
            .is_some_and(|slot| self.holds_position(tree.position(slot), sources, group))
    }

    /// The holds of a run that may be of use to this worker.
    pub fn own_and_pools<'h>(&self, holds: &'h [Hold]) -> impl Iterator<Item = &'h Hold> + use<'h> {
        let pooled = holds.iter().rev().take_while(|hold| hold.holder.owner().is_pool());
        owned_by(holds, self.owner).iter().chain(pooled)
    }

    fn counts(&self, hold: &Hold, sources: Sources, group: &Group) -> bool {
        let (owner, plane) = (hold.holder.owner(), self.index.ledger.plane(hold.holder));
        let reaches = |audience| match audience {
            Audience::Shared => self.with_shared,
            _ => self.worker.audiences().any(|own| own == audience),
        };
        let is_source = if owner.is_pool() {
            sources.has_pools()
                && self.index.pools.get(owner).and_then(Backend::audience).is_some_and(reaches)
        } else {
            sources != Sources::Pools
        };
        is_source && sources.tiers().iter().any(|&tier| self.shows(plane, tier, group))
    }
}
