//! Stores: finding each block's place, or letting it wait for one.

use super::groups::Placing;
use super::{ModelIndex, Offload, Source, Tally};
use crate::bits;
use crate::config::Time;
use crate::ledger::{Known, Location, PlaneKind, Remembered};
use crate::lower_tier::{Claim, Edge, Orphan};
use crate::tree::{Owner, Slot, Span};
use crate::types::event::{Attention, Batch, Skip, Store, StreamId, Tier};
use crate::types::hash::has_repeats;
use crate::types::hash::{ContentHash, EngineHash};

/// What the next block of a chain follows.
#[derive(Clone, Copy)]
enum Anchor {
    /// A placed block, or the root.
    Placed(Option<Slot>),
    Waiting(EngineHash),
    /// The event gave no parent, and is not to be trusted on that.
    Unknown,
}

/// The blocks of a store that are still to be dealt with.
struct Chain<'a> {
    owner: Owner,
    claim: Claim,
    /// The event overrules the places that its hashes had.
    firm: bool,
    hashes: &'a [EngineHash],
    contents: &'a [ContentHash],
    now: Time,
}

impl ModelIndex {
    pub(super) fn store(
        &mut self,
        source: &Source,
        store: &Store,
        batch: &Batch,
        tally: &mut Tally,
    ) -> Result<(), Skip> {
        let (owner, tier) = (source.owner, source.tier_of(store.medium));
        let groups = &self.workers[owner].groups;
        let group = store.group.or((tier == Tier::Npu).then(|| groups.lead()));
        let placing = groups.placing(store, group, tier == Tier::Npu)?;
        let is_full = group
            .and_then(|index| groups.find(index))
            .is_some_and(|group| group.attention == Attention::Full);
        let location = Location { stream: source.stream, tier, group, confirmed: true };
        let claim = self.claim(source, store, location);
        let hashes = &batch.hashes[store.hashes.clone()];
        if let Some(parent) = store.parent.filter(|_| !source.complete && is_full && claim.is_device()) {
            self.confirm_prefix(source, location, parent);
        }
        let firm = claim.is_device() && !store.tentative;
        let chain = Chain {
            owner,
            claim,
            firm,
            hashes,
            contents: &batch.contents[store.contents.clone()],
            now: source.now,
        };
        let waiting = match placing {
            Placing::ByHash => self.store_by_hash(&chain),
            Placing::ByContent => {
                let anchor = self.anchor(&chain, store.parent, source.complete)?;
                self.store_chain(chain, anchor)?
            }
        };
        self.has_lower_tier |= tier != Tier::Npu;
        tally.stored_blocks += hashes.len() as u64;
        tally.salted_stores += u64::from(store.salted);
        // Sparse groups wait for the rest of their batch as a matter of course.
        if is_full || tier != Tier::Npu {
            tally.orphan_blocks += waiting as u64;
        }
        self.maintenance.count_additions(hashes.len());
        Ok(())
    }

    fn claim(&self, source: &Source, store: &Store, location: Location) -> Claim {
        let options = self.workers[source.owner].options;
        let on_stream = source.stream != StreamId::HTTP;
        let announces = match options.offload {
            Offload::Auto => store.medium.is_some_and(|medium| medium.announces),
            offload => offload == Offload::Pool,
        };
        if location.tier != Tier::Npu && on_stream && announces {
            return Claim::Announced;
        }
        Claim::Cached { location, counted: self.counts_copies(source.owner, location) }
    }

    /// An announcement is for the pools, so it may build on what they hold.
    fn known_for(&self, chain: &Chain, hash: EngineHash) -> Option<Known> {
        let from_pools =
            || matches!(chain.claim, Claim::Announced).then(|| self.ledger.agreed(hash, Owner::is_pool))?;
        self.ledger.known_to(chain.owner, hash).or_else(from_pools)
    }

    fn anchor(&self, chain: &Chain, parent: Option<EngineHash>, complete: bool) -> Result<Anchor, Skip> {
        let anchor = match parent {
            None if complete || chain.claim.is_device() => Anchor::Placed(None),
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

    /// Returns how many blocks wait.
    fn store_by_hash(&mut self, chain: &Chain) -> usize {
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

    /// Returns how many blocks wait.
    fn store_chain(&mut self, mut chain: Chain, mut anchor: Anchor) -> Result<usize, Skip> {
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

    /// Whether a lower tier's word is the first on where a hash stands.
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
            Claim::Cached { location, counted } => {
                let holder = self.ledger.holder(owner, PlaneKind::Cache(location));
                self.ledger.add_copies(holder, span, counted.then_some(1));
            }
        }
    }

    /// Places whatever waited for these blocks, which the worker has just come to know.
    pub(super) fn attach_waiting(&mut self, owner: Owner, spans: &[Span], now: Time) {
        if self.workers[owner].waiting.is_empty() {
            return;
        }
        let mut parents: Vec<Slot> = spans.iter().flat_map(|span| span.slots()).collect();
        for &slot in &parents {
            let hash = self.ledger.tree().hash(slot);
            if let Some(orphan) = self.workers[owner].waiting.take(hash) {
                self.settle(owner, slot.span(), &orphan, now);
            }
        }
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

    fn settle(&mut self, owner: Owner, span: Span, orphan: &Orphan, now: Time) {
        for &(location, copies) in &orphan.locations {
            let holder = self.ledger.holder(owner, PlaneKind::Cache(location));
            let is_counted = location.confirmed && self.counts_copies(owner, location);
            self.ledger.add_copies(holder, span, is_counted.then_some(copies));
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
