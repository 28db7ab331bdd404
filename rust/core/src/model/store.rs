//! Stores: finding each block's place, or letting it wait for one.

use super::groups::Placing;
use super::maintenance::SWEEPS_PER_LIFETIME;
use super::{ModelIndex, Source, Tally};
use crate::bits;
use crate::config::Time;
use crate::ledger::{Known, Location, PlaneKind, Remembered};
use crate::lower_tier::{Claim, Edge, Orphan};
use crate::tree::{Owner, Slot, Span};
use crate::types::event::{Attention, Batch, Event, Skip, Store, StreamId, Tier};
use crate::types::hash::{ContentHash, EngineHash, has_repeats};

/// What the next block of a chain follows.
#[derive(Clone, Copy)]
enum Anchor {
    /// A placed block, or the root.
    Placed(Option<Slot>),
    Waiting(EngineHash),
    /// The event gave no parent, and is not to be trusted on that.
    Unknown,
}

/// Consecutive blocks of a store.
#[derive(Clone, Copy)]
pub(super) struct Chain<'a> {
    pub owner: Owner,
    pub claim: Claim,
    pub parent: Option<EngineHash>,
    /// Without a parent, the chain begins a prompt.
    pub trusts_root: bool,
    /// The event overrules the places that its engine hashes had.
    pub firm: bool,
    pub hashes: &'a [EngineHash],
    /// One for each hash, or none.
    pub contents: &'a [ContentHash],
    pub now: Time,
}

impl<'a> Chain<'a> {
    pub fn new(source: &Source, store: &Store, batch: &'a Batch, claim: Claim) -> Self {
        Self {
            owner: source.owner,
            claim,
            parent: store.parent,
            trusts_root: true,
            firm: false,
            hashes: &batch.hashes[store.hashes.clone()],
            contents: &batch.contents[store.contents.clone()],
            now: source.now,
        }
    }

    /// The chain must have its contents.
    pub fn split_at(self, at: usize) -> (Self, Self) {
        let parent = self.hashes[..at].last().copied().or(self.parent);
        (
            Self { hashes: &self.hashes[..at], contents: &self.contents[..at], ..self },
            Self { hashes: &self.hashes[at..], contents: &self.contents[at..], parent, ..self },
        )
    }
}

impl ModelIndex {
    /// `following` are the batch's later events.
    pub(super) fn store(
        &mut self,
        source: &Source,
        (store, following): (&Store, &[Event]),
        batch: &Batch,
        tally: &mut Tally,
    ) -> Result<(), Skip> {
        let (tier, groups) = (source.tier_of(store.medium), &self.workers[source.owner].groups);
        let group = store.group.or((tier == Tier::Npu).then(|| groups.lead()));
        let placing = groups.placing(store, group)?;
        let location = Location::new(source.stream, tier, group);
        let orphans = if tier == Tier::Npu {
            self.store_on_device(source, (store, following), batch, location, placing)?
        } else {
            let waiting = self.store_below(source, (store, batch), location, placing)?;
            self.has_lower_tier = true;
            waiting
        };
        tally.stored_blocks += store.hashes.len() as u64;
        tally.salted_stores += u64::from(store.salted);
        tally.orphan_blocks += orphans as u64;
        self.maintenance.count_additions(store.hashes.len());
        Ok(())
    }

    /// Returns how many whole blocks of full attention wait for their parent. Other blocks often wait without
    /// any fault: for the rest of their batch, or under a parent that is never announced.
    fn store_on_device(
        &mut self,
        source: &Source,
        (store, following): (&Store, &[Event]),
        batch: &Batch,
        location: Location,
        placing: Placing,
    ) -> Result<usize, Skip> {
        let (owner, counted) = (source.owner, self.counts_copies(source.owner, location));
        let mut chain = Chain::new(source, store, batch, Claim::Cached { location, counted });
        let worker = &mut self.workers[owner];
        let group = location.group.and_then(|index| worker.groups.find(index));
        let is_whole =
            group.is_some_and(|group| store.block_size == 0 || store.block_size == group.block_size);
        let is_full = is_whole && group.is_some_and(|group| group.attention == Attention::Full);
        if let Some(plain) = store.unrooted {
            worker.own_tiers.add_root(plain, chain.contents[0]);
        }
        chain.firm = match placing {
            // A tail's hash may also be that of a whole block, whose place stands.
            Placing::Tail => chain.hashes.iter().all(|&hash| {
                self.ledger.known_to(owner, hash).is_none() && worker.waiting.edge(hash).is_none()
            }),
            _ => !store.tentative,
        };
        if let Some(parent) = store.parent {
            if is_full && (!source.complete || worker.habits.full_reports) {
                self.confirm_prefix(source, location, parent, chain.hashes.len() > 1);
            }
        } else if is_whole && let Some(held) = self.repeated_blocks(source, (store, following), batch) {
            let claim = Claim::Cached { location, counted: false };
            if placing == Placing::ByContent && is_full {
                let (held, rest) = chain.split_at(held.end);
                self.store_by_content(Chain { claim, ..held })?;
                self.store_by_content(Chain { claim: Claim::Described, ..rest })?;
            } else {
                self.store_by_hash(&Chain { claim, hashes: &chain.hashes[held], ..chain });
            }
            return Ok(0);
        }
        let waiting = match placing {
            Placing::ByContent | Placing::Tail => self.store_by_content(chain)?,
            Placing::ByHash | Placing::Chunk(_) => self.store_by_hash(&chain),
        };
        Ok(if is_full { waiting } else { 0 })
    }

    /// An announcement is for the pools, so it may build on what they hold.
    fn known_for(&self, chain: &Chain, hash: EngineHash) -> Option<Known> {
        let from_pools =
            || matches!(chain.claim, Claim::Announced).then(|| self.ledger.agreed(hash, Owner::is_pool))?;
        self.ledger.known_to(chain.owner, hash).or_else(from_pools)
    }

    fn anchor(&self, chain: &Chain) -> Result<Anchor, Skip> {
        let anchor = match chain.parent {
            None if chain.trusts_root => Anchor::Placed(None),
            None => Anchor::Unknown,
            Some(parent) => self
                .known_for(chain, parent)
                .map_or(Anchor::Waiting(parent), |known| Anchor::Placed(Some(known.slot))),
        };
        let is_cycle = match anchor {
            Anchor::Placed(_) => !chain.firm && has_repeats(chain.hashes),
            Anchor::Unknown => has_repeats(chain.hashes),
            Anchor::Waiting(parent) => {
                has_repeats(chain.hashes)
                    || self.workers[chain.owner].waiting.closes_cycle(parent, chain.hashes)
            }
        };
        if is_cycle { Err(Skip::Cycle) } else { Ok(anchor) }
    }

    /// Claims blocks wherever their engine hashes stand. Returns how many wait for a place.
    pub(super) fn store_by_hash(&mut self, chain: &Chain) -> usize {
        let (mut hashes, mut waiting) = (chain.hashes, 0);
        while let Some(&hash) = hashes.first() {
            let count = if let Some(known) = self.known_for(chain, hash) {
                bits::count(self.claim_known(chain, known, hashes).mask)
            } else {
                self.workers[chain.owner].waiting.entry(hash, None, chain.now).claim(chain.claim, chain.now);
                waiting += 1;
                1
            };
            hashes = &hashes[count..];
        }
        waiting
    }

    /// Places blocks after their parent, and claims them. Returns how many wait for a place.
    pub(super) fn store_by_content(&mut self, mut chain: Chain) -> Result<usize, Skip> {
        let mut anchor = self.anchor(&chain)?;
        let mut waiting = 0;
        while let Some(&hash) = chain.hashes.first() {
            let count;
            (count, anchor) = match anchor {
                Anchor::Placed(parent) if chain.firm => self.claim_new(&chain, parent, chain.hashes.len())?,
                _ if let Some(known) = self.kept_place(&chain, anchor) => {
                    let hashes = if chain.firm { &chain.hashes[..1] } else { chain.hashes };
                    let count = bits::count(self.claim_known(&chain, known, hashes).mask);
                    (count, Anchor::Placed(self.known_for(&chain, hashes[count - 1]).map(|known| known.slot)))
                }
                Anchor::Placed(parent) if self.is_unplaced(&chain, hash) => {
                    let count =
                        chain.hashes.iter().take_while(|&&hash| self.is_unplaced(&chain, hash)).count();
                    self.claim_new(&chain, parent, count)?
                }
                _ => {
                    self.wait(&chain, anchor);
                    waiting += 1;
                    (1, Anchor::Waiting(hash))
                }
            };
            (chain.hashes, chain.contents) = (&chain.hashes[count..], &chain.contents[count..]);
        }
        Ok(waiting)
    }

    /// Where the chain's next hash already stands, unless the event overrules that.
    fn kept_place(&self, chain: &Chain, anchor: Anchor) -> Option<Known> {
        let tree = self.ledger.tree();
        self.known_for(chain, chain.hashes[0]).filter(|known| {
            let has_that_parent =
                matches!(anchor, Anchor::Waiting(parent) if tree.parent_hash(known.slot) == Some(parent));
            !chain.firm || has_that_parent && tree.content(tree.position(known.slot)) == chain.contents[0]
        })
    }

    /// Whether no event has said yet where this engine hash stands, so that even a lower tier's may.
    fn is_unplaced(&self, chain: &Chain, hash: EngineHash) -> bool {
        self.known_for(chain, hash).is_none()
            && !self.workers[chain.owner].waiting.edge(hash).is_some_and(|edge| edge.firm)
    }

    fn wait(&mut self, chain: &Chain, anchor: Anchor) {
        let hash = chain.hashes[0];
        if let Some(known) = self.ledger.known_to(chain.owner, hash) {
            self.displace(chain.owner, known.slot, chain.now);
        }
        let edge = match anchor {
            Anchor::Waiting(parent) => Some(Edge { parent, content: chain.contents[0], firm: chain.firm }),
            _ => None,
        };
        self.workers[chain.owner].waiting.entry(hash, edge, chain.now).claim(chain.claim, chain.now);
        debug_assert!(
            self.ledger.known_to(chain.owner, hash).is_none(),
            "a block is placed or waiting, never both"
        );
    }

    fn claim_known(&mut self, chain: &Chain, known: Known, hashes: &[EngineHash]) -> Span {
        let span = self.ledger.tree().neighbours(known.slot, hashes, known.mask);
        self.deposit(chain.owner, chain.claim, span, chain.now);
        if matches!(chain.claim, Claim::Announced) {
            self.attach_waiting(chain.owner, &[span], chain.now);
        }
        span
    }

    fn claim_new(
        &mut self,
        chain: &Chain,
        parent: Option<Slot>,
        count: usize,
    ) -> Result<(usize, Anchor), Skip> {
        let mut spans = std::mem::take(&mut self.spare_spans);
        self.place(
            chain.owner,
            parent,
            (&chain.hashes[..count], &chain.contents[..count]),
            &mut spans,
            chain.now,
        )?;
        // First, since a block that waited brings its copies, and a repeat must not add one to them.
        self.settle_waiting(chain.owner, &spans, chain.now);
        for &span in &spans {
            self.deposit(chain.owner, chain.claim, span, chain.now);
            self.join_pools(span, chain.now);
        }
        self.attach_waiting(chain.owner, &spans, chain.now);
        let last = spans.last().map(|span| span.last());
        spans.clear();
        self.spare_spans = spans;
        Ok((count, Anchor::Placed(last)))
    }

    fn deposit(&mut self, owner: Owner, claim: Claim, span: Span, now: Time) {
        match claim {
            Claim::Announced => self.ledger.remember(owner, Remembered::Announced, span, now),
            Claim::Described => self.ledger.remember(owner, Remembered::Evicted, span, now),
            Claim::Cached { location, counted } => {
                self.hold(owner, location, span, counted.then_some(1), now)
            }
        }
    }

    /// Adds so many copies of each block, or without a count just makes sure that it is held.
    fn hold(&mut self, owner: Owner, location: Location, span: Span, copies: Option<u32>, now: Time) {
        let holder = self.ledger.holder(owner, PlaneKind::Cache(location));
        if location.tier == Tier::Npu {
            self.ledger.add_copies(holder, span, copies);
        } else {
            // Blocks of one age share a hold, so ages are rounded to what the sweep can tell apart.
            let lifetime = self.workers[owner].own_tiers.lifetime(&location, &self.config);
            let stamp = lifetime.map_or(0, |lifetime| now - now % (lifetime / SWEEPS_PER_LIFETIME).max(1));
            self.ledger.add(holder, span, stamp);
        }
        debug_assert!(
            span.slots().all(|slot| self
                .ledger
                .known_to(owner, self.ledger.tree().hash(slot))
                .is_some_and(|known| known.slot == slot)),
            "to one worker, an engine hash means one block"
        );
    }

    /// Places whatever waited for these blocks, which the worker has just come to know.
    pub(super) fn attach_waiting(&mut self, owner: Owner, spans: &[Span], now: Time) {
        if self.workers[owner].waiting.is_empty() {
            return;
        }
        self.settle_waiting(owner, spans, now);
        let mut parents: Vec<Slot> = spans.iter().flat_map(|span| span.slots()).collect();
        let mut placed = Vec::new();
        while let Some(parent) = parents.pop() {
            let hash = self.ledger.tree().hash(parent);
            for (hash, orphan) in self.workers[owner].waiting.take_children(hash) {
                let is_wanted =
                    orphan.is_alive(now, &self.config) && self.ledger.known_to(owner, hash).is_none();
                let Some(edge) = orphan.edge.filter(|_| is_wanted) else { continue };
                if self.place(owner, Some(parent), (&[hash], &[edge.content]), &mut placed, now).is_ok()
                    && let Some(span) = placed.pop()
                {
                    self.settle(owner, span, &orphan, now);
                    self.join_pools(span, now);
                    parents.push(span.last());
                }
            }
        }
    }

    /// Settles those of these blocks that were waiting themselves.
    fn settle_waiting(&mut self, owner: Owner, spans: &[Span], now: Time) {
        if self.workers[owner].waiting.is_empty() {
            return;
        }
        for slot in spans.iter().flat_map(|span| span.slots()) {
            let orphan = self.workers[owner].waiting.take(self.ledger.tree().hash(slot));
            if let Some(orphan) = orphan.filter(|orphan| orphan.is_alive(now, &self.config)) {
                self.settle(owner, slot.span(), &orphan, now);
            }
        }
    }

    /// Gives a block that has found its place all that was claimed for it while it waited.
    fn settle(&mut self, owner: Owner, span: Span, orphan: &Orphan, now: Time) {
        for &(location, copies) in &orphan.locations {
            let is_counted = location.confirmed && self.counts_copies(owner, location);
            self.hold(owner, location, span, is_counted.then_some(copies), now);
            let worker = &self.workers[owner];
            let is_placeholder =
                orphan.edge.is_none() && location.tier != Tier::Npu && location.stream != StreamId::HTTP;
            if is_placeholder && worker.own_tiers.wants_chunk_ends() && worker.groups.is_main(location.group)
            {
                self.add_chunk_end(owner, span, false);
            }
        }
        if orphan.is_announced(now, &self.config) {
            self.ledger.remember(owner, Remembered::Announced, span, now);
        } else if orphan.locations.is_empty() {
            self.ledger.remember(owner, Remembered::Evicted, span, now);
        }
    }

    /// Only an engine's own stream announces each physical copy, and only on the device.
    fn counts_copies(&self, owner: Owner, location: Location) -> bool {
        location.tier == Tier::Npu
            && location.stream != StreamId::HTTP
            && self.workers[owner].options.count_copies
    }
}
