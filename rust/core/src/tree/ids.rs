//! The small integers by which the tree refers to places and holders.

use serde::{Deserialize, Serialize};

use crate::bits;

/// The most blocks in a run: one for each bit of a mask.
pub const RUN_BLOCKS: usize = 64;

pub type RunId = u32;
pub type LaneId = u32;

/// A block in the tree: a run and an offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position(pub(super) u32);

impl Position {
    /// Before the first block of every prompt.
    pub const ROOT: Self = Self(u32::MAX);

    pub fn new(run: RunId, offset: usize) -> Self {
        Self(run << 6 | offset as u32)
    }

    pub fn run(self) -> RunId {
        self.0 >> 6
    }

    pub fn offset(self) -> usize {
        self.0 as usize % RUN_BLOCKS
    }
}

/// A block under one engine hash: a lane and an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub(super) u32);

impl Slot {
    pub fn new(lane: LaneId, offset: usize) -> Self {
        Self(lane << 6 | offset as u32)
    }

    pub fn lane(self) -> LaneId {
        self.0 >> 6
    }

    pub fn offset(self) -> usize {
        self.0 as usize % RUN_BLOCKS
    }

    pub fn span(self) -> Span {
        Span { lane: self.lane(), mask: 1 << self.offset() }
    }
}

/// Some slots of one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub lane: LaneId,
    pub mask: u64,
}

impl Span {
    pub fn within(self, mask: u64) -> Self {
        Self { lane: self.lane, mask: self.mask & mask }
    }

    pub fn slots(self) -> impl Iterator<Item = Slot> {
        bits::each(self.mask).map(move |offset| Slot::new(self.lane, offset))
    }

    /// The deepest slot; the span must not be empty.
    pub fn last(self) -> Slot {
        Slot::new(self.lane, bits::end(self.mask) - 1)
    }
}

/// A worker, or one backend of a pool. Pools sort after workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Owner(pub(super) u32);

impl Owner {
    /// How many workers, and how many pool backends, one model can have.
    pub const LIMIT: usize = 1 << 18;

    pub fn new(is_pool: bool, index: usize) -> Self {
        Self((usize::from(is_pool) * Self::LIMIT + index) as u32)
    }

    pub fn is_pool(self) -> bool {
        self.0 as usize >= Self::LIMIT
    }

    /// A worker's index, and for a pool more than any worker's.
    pub fn number(self) -> usize {
        self.0 as usize
    }

    pub fn index(self) -> usize {
        self.0 as usize % Self::LIMIT
    }
}

/// One of an owner's planes, such as its device tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Holder(pub(super) u32);

impl Holder {
    pub const PLANES: usize = 1 << 13;

    pub fn new(owner: Owner, plane: usize) -> Self {
        Self(owner.0 * Self::PLANES as u32 + plane as u32)
    }

    pub fn owner(self) -> Owner {
        Owner(self.0 / Self::PLANES as u32)
    }

    pub fn plane(self) -> usize {
        self.0 as usize % Self::PLANES
    }
}

/// Who may use a lane's hashes: everyone, or the one worker that disagrees with the others about them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scope(pub(super) u32);

impl Scope {
    pub const SHARED: Self = Self(0);

    pub fn private(owner: Owner) -> Self {
        Self(owner.0 + 1)
    }
}
