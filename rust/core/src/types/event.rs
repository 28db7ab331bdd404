//! Events as the index takes them: decoded, with their tokens already hashed.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::types::hash::{ContentHash, EngineHash};

/// One stream of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId(pub u64);

impl StreamId {
    /// Stands for `POST /events`, which has no stream.
    pub const HTTP: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    Npu,
    Cpu,
    Disk,
}

/// What events and registrations call each tier, in any case.
pub const TIER_NAMES: [(&str, Tier); 18] = [
    ("gpu", Tier::Npu),
    ("npu", Tier::Npu),
    ("xpu", Tier::Npu),
    ("hbm", Tier::Npu),
    ("device", Tier::Npu),
    ("cpu", Tier::Cpu),
    ("cpu_pinned", Tier::Cpu),
    ("host", Tier::Cpu),
    ("memory", Tier::Cpu),
    ("disk", Tier::Disk),
    ("storage", Tier::Disk),
    ("ssd", Tier::Disk),
    ("nvme", Tier::Disk),
    ("dfs", Tier::Disk),
    ("nof_ssd", Tier::Disk),
    ("fs", Tier::Disk),
    ("obj", Tier::Disk),
    ("external", Tier::Disk),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Medium {
    pub tier: Tier,
    /// Spelled as the store connectors do, which only announce a write to a pool.
    pub announces: bool,
}

impl Medium {
    pub(crate) fn parse(name: &[u8]) -> Option<Self> {
        let tier = if name == b"GPU" {
            Tier::Npu
        } else {
            TIER_NAMES.iter().find(|(known, _)| name.eq_ignore_ascii_case(known.as_bytes()))?.1
        };
        Some(Self { tier, announces: matches!(name, b"cpu" | b"disk") })
    }
}

/// What a cache group needs before it can serve a boundary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attention {
    /// Every block before it.
    Full,
    /// The blocks under a window of this many tokens.
    Window(u32),
    /// The one block that ends there.
    State,
    /// Nothing: encoders keep no prefix.
    Unused,
}

impl Attention {
    pub(crate) fn parse(kind: &[u8], window: Option<u32>) -> Self {
        let is = |known: &str| {
            kind.iter().filter(|&&byte| byte != b'_').map(u8::to_ascii_lowercase).eq(known.bytes())
        };
        if kind == b"full_attention" {
            Self::Full
        } else if is("slidingwindow") || is("slidingwindowmla") || is("chunkedlocalattention") {
            // A window of unknown size may need everything.
            Self::Window(window.unwrap_or(u32::MAX))
        } else if is("mamba") {
            Self::State
        } else if is("encoderonlyattention") || is("crossattention") {
            Self::Unused
        } else {
            Self::Full
        }
    }
}

/// Cache groups are numbered below this.
pub const MAX_GROUPS: u8 = 128;

/// Why an event was not used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Skip {
    /// The payload is no batch of events.
    UndecodableBatch,
    /// A field is missing or has the wrong type.
    Malformed,
    UnknownKind,
    UnknownMedium,
    /// The block would be its own ancestor.
    Cycle,
    /// A removal of a block that is not held there; counted by block.
    UnknownBlock,
    /// The blocks are neither of their group's size, nor a tail, nor a chunk.
    BlockSizeMismatch,
    /// The group's block size neither divides the index's nor is a multiple of it.
    FinerGroup,
    /// The group has no say in prefix hits.
    UnusedGroup,
    /// A pool event names no hash, and its key holds none.
    NoHash,
    /// A pool's key is that of a drafter's state, which makes no prefix hit.
    DraftState,
    /// An `LMCache` chunk, which names no salt or adapter, matches no single device store of its worker.
    UnknownRoot,
    /// A pool event is about the device.
    PoolDeviceMedium,
    /// A pool event belongs to no model that has a worker.
    UnknownModel,
    TooManyBackends,
    /// An engine's event came on the stream of a node pool.
    EngineEventOnPool,
    /// The index failed, and the model was reset.
    InternalError,
}

/// A hash of the event's `ownership`, which tells apart two stores on one medium. Zero is the engine's own.
pub type Ownership = u32;

pub(crate) fn ownership(name: &[u8]) -> Ownership {
    if name.is_empty() { 0 } else { xxhash_rust::xxh3::xxh3_64(name) as u32 | 1 }
}

#[derive(Clone, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts of the wire")]
pub struct Store {
    /// In [`Batch::hashes`].
    pub hashes: Range<usize>,
    /// In [`Batch::contents`]: one per engine hash, or none if the tokens do not say what each block is.
    pub contents: Range<usize>,
    /// In [`Batch::tokens`]. Kept only where the blocks may be chunks that must be cut to the engine's size.
    pub tokens: Range<usize>,
    pub parent: Option<EngineHash>,
    /// What the first content hash would be without the prompt's adapter and salt, if it has either.
    pub unrooted: Option<ContentHash>,
    pub medium: Option<Medium>,
    pub group: Option<u8>,
    pub attention: Option<Attention>,
    pub ownership: Ownership,
    /// Zero if the event does not say.
    pub block_size: u32,
    pub lookahead: u32,
    pub eagle: bool,
    pub salted: bool,
    /// It came as an array, as vLLM's events did up to 0.23.
    pub as_array: bool,
    pub has_locality: bool,
    /// The contents only stand in for tokens, so an engine hash that is known keeps its place.
    pub tentative: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Remove {
    pub hashes: Range<usize>,
    pub medium: Option<Medium>,
    pub group: Option<u8>,
    pub ownership: Ownership,
}

/// What an object's key says besides its hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyForm {
    pub group: Option<u8>,
    /// The connector that writes such keys looks a prompt up from block 0, whatever its device holds.
    pub from_start: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolAction {
    Stored,
    Removed,
    Cleared,
}

#[derive(Clone, Debug)]
pub struct PoolEvent {
    pub action: PoolAction,
    pub hashes: Range<usize>,
    pub tier: Option<Tier>,
    pub key: KeyForm,
    /// How many events were merged into this one.
    pub merged: usize,
    pub backend: Box<str>,
    /// Empty if the event names none, as is the tenant.
    pub model: Box<str>,
    pub tenant: Box<str>,
}

#[derive(Clone, Debug)]
pub enum EngineEvent {
    Store(Store),
    Remove(Remove),
    Clear(Option<Medium>),
}

#[derive(Clone, Debug)]
pub enum Event {
    Engine(EngineEvent),
    Pool(PoolEvent),
}

/// The events of one message, in order. Like neighbours may be merged into one.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub events: Vec<Event>,
    pub hashes: Vec<EngineHash>,
    pub contents: Vec<ContentHash>,
    pub tokens: Vec<u32>,
    /// What the decoder left out.
    pub skipped: Vec<Skip>,
    /// How many events came, before merging and skipping.
    pub engine_events: u64,
    pub pool_events: u64,
}

impl Batch {
    /// Adds a store of these blocks; the ranges in `store` are filled in.
    pub fn push_store(&mut self, hashes: &[EngineHash], contents: &[ContentHash], store: &Store) {
        let (hashes, contents) = (append(&mut self.hashes, hashes), append(&mut self.contents, contents));
        self.events.push(Event::Engine(EngineEvent::Store(Store {
            hashes,
            contents,
            tokens: 0..0,
            ..*store
        })));
    }

    /// Adds a removal of these blocks; the range in `remove` is filled in.
    pub fn push_remove(&mut self, hashes: &[EngineHash], remove: &Remove) {
        let hashes = append(&mut self.hashes, hashes);
        self.events.push(Event::Engine(EngineEvent::Remove(Remove { hashes, ..*remove })));
    }

    pub(crate) fn items(&self) -> usize {
        self.events.len()
            + self.hashes.len()
            + self.contents.len()
            + self.tokens.len() / 2
            + self.skipped.len()
    }

    pub(crate) fn emptied(mut self) -> Self {
        self.events.clear();
        self.hashes.clear();
        self.contents.clear();
        self.tokens.clear();
        self.skipped.clear();
        Self { engine_events: 0, pool_events: 0, ..self }
    }

    pub(crate) fn stores(&self) -> impl Iterator<Item = &Store> {
        self.events.iter().filter_map(Event::store)
    }
}

impl Event {
    pub(crate) fn store(&self) -> Option<&Store> {
        if let Self::Engine(EngineEvent::Store(store)) = self { Some(store) } else { None }
    }
}

pub(crate) fn append<T: Copy>(all: &mut Vec<T>, more: &[T]) -> Range<usize> {
    all.extend_from_slice(more);
    all.len() - more.len()..all.len()
}
