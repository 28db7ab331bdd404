//! Stores: finding each block's place, or letting it wait for one.

use super::groups::Placing;
use super::{ModelIndex, Offload, Source, Tally};
use crate::bits;
use crate::config::Time;
use crate::ledger::{Known, Recollection, Role, Shelf};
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
    /// The event overrules the places that its names had.
    firm: bool,
    names: &'a [EngineHash],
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
        let shelf = Shelf { stream: source.stream, tier, group, confirmed: true };
        let claim = self.claim(source, store, shelf);
        let names = &batch.names[store.names.clone()];
        if let Some(parent) = store.parent.filter(|_| !source.complete && is_full && claim.is_device()) {
            self.confirm_prefix(source, shelf, parent);
        }
        let firm = claim.is_device() && !store.tentative;
        let chain = Chain {
            owner,
            claim,
            firm,
            names,
            contents: &batch.contents[store.contents.clone()],
            now: source.now,
        };
        let waiting = match placing {
            Placing::ByName => self.store_by_name(&chain),
            Placing::ByContent => {
                let anchor = self.anchor(&chain, store.parent, source.complete)?;
                self.store_chain(chain, anchor)?
            }
        };
        self.has_lower_tier |= tier != Tier::Npu;
        tally.stored_blocks += names.len() as u64;
        tally.salted_stores += u64::from(store.salted);
        // Sparse groups wait for the rest of their batch as a matter of course.
        if is_full || tier != Tier::Npu {
            tally.orphan_blocks += waiting as u64;
        }
        self.upkeep.count_additions(names.len());
        Ok(())
    }

    fn claim(&self, source: &Source, store: &Store, shelf: Shelf) -> Claim {
        let options = self.workers[source.owner].options;
        let on_stream = source.stream != StreamId::HTTP;
        let announces = match options.offload {
            Offload::Auto => store.medium.is_some_and(|medium| medium.announces),
            offload => offload == Offload::Pool,
        };
        if shelf.tier != Tier::Npu && on_stream && announces {
            return Claim::Announced;
        }
        Claim::Cached { shelf, counted: self.counts_copies(source.owner, shelf) }
    }

    /// An announcement is for the pools, so it may build on what they hold.
    fn known_for(&self, chain: &Chain, name: EngineHash) -> Option<Known> {
        let from_pools =
            || matches!(chain.claim, Claim::Announced).then(|| self.ledger.agreed(name, Owner::is_pool))?;
        self.ledger.known_to(chain.owner, name).or_else(from_pools)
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
            Anchor::Placed(_) => !chain.firm && has_repeats(chain.names),
            Anchor::Unknown => has_repeats(chain.names),
            Anchor::Waiting(parent) => {
                has_repeats(chain.names)
                    || self.workers[chain.owner].waiting.closes_cycle(parent, chain.names)
            }
        };
        if is_cycle { Err(Skip::Cycle) } else { Ok(anchor) }
    }

    /// Returns how many blocks wait.
    fn store_by_name(&mut self, chain: &Chain) -> usize {
        let (mut names, mut waiting) = (chain.names, 0);
        while let Some(&name) = names.first() {
            let count = if let Some(known) = self.known_for(chain, name) {
                bits::count(self.claim_known(chain, known, names).mask)
            } else {
                self.workers[chain.owner].waiting.entry(name, None, chain.now).claim(chain.claim, chain.now);
                waiting += 1;
                1
            };
            names = &names[count..];
        }
        waiting
    }

    /// Returns how many blocks wait.
    fn store_chain(&mut self, mut chain: Chain, mut anchor: Anchor) -> Result<usize, Skip> {
        let mut waiting = 0;
        while let Some(&name) = chain.names.first() {
            let count;
            (count, anchor) = match anchor {
                Anchor::Placed(parent) if chain.firm => self.claim_new(&chain, parent, chain.names.len())?,
                _ if let Some(known) = self.kept_place(&chain, anchor) => {
                    let names = if chain.firm { &chain.names[..1] } else { chain.names };
                    let count = bits::count(self.claim_known(&chain, known, names).mask);
                    (count, Anchor::Placed(self.known_for(&chain, names[count - 1]).map(|known| known.slot)))
                }
                Anchor::Placed(parent) if self.is_unplaced(&chain, name) => {
                    let count =
                        chain.names.iter().take_while(|&&name| self.is_unplaced(&chain, name)).count();
                    self.claim_new(&chain, parent, count)?
                }
                _ => {
                    self.wait(&chain, anchor);
                    waiting += 1;
                    (1, Anchor::Waiting(name))
                }
            };
            (chain.names, chain.contents) = (&chain.names[count..], &chain.contents[count..]);
        }
        Ok(waiting)
    }

    /// Where the chain's next name already stands, unless the event overrules that.
    fn kept_place(&self, chain: &Chain, anchor: Anchor) -> Option<Known> {
        let tree = &self.ledger.tree;
        self.known_for(chain, chain.names[0]).filter(|known| {
            let has_that_parent =
                matches!(anchor, Anchor::Waiting(parent) if tree.parent_name(known.slot) == Some(parent));
            !chain.firm || has_that_parent && tree.content(tree.position(known.slot)) == chain.contents[0]
        })
    }

    /// Whether a lower tier's word is the first on where a name stands.
    fn is_unplaced(&self, chain: &Chain, name: EngineHash) -> bool {
        self.known_for(chain, name).is_none()
            && !self.workers[chain.owner].waiting.edge(name).is_some_and(|edge| edge.firm)
    }

    fn wait(&mut self, chain: &Chain, anchor: Anchor) {
        let name = chain.names[0];
        if let Some(known) = self.ledger.known_to(chain.owner, name) {
            self.displace(chain.owner, known.slot, chain.now);
        }
        let edge = match anchor {
            Anchor::Waiting(parent) => Some(Edge { parent, content: chain.contents[0], firm: chain.firm }),
            _ => None,
        };
        self.workers[chain.owner].waiting.entry(name, edge, chain.now).claim(chain.claim, chain.now);
    }

    fn claim_known(&mut self, chain: &Chain, known: Known, names: &[EngineHash]) -> Span {
        let span = self.ledger.tree.neighbours(known.slot, names, known.mask);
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
            (&chain.names[..count], &chain.contents[..count]),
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
            Claim::Announced => self.ledger.remember(owner, Recollection::Announced, span, now),
            Claim::Cached { shelf, counted } => {
                let holder = self.ledger.holder(owner, Role::Cache(shelf));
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
            let name = self.ledger.tree.name(slot);
            if let Some(orphan) = self.workers[owner].waiting.take(name) {
                self.settle(owner, slot.span(), &orphan, now);
            }
        }
        let mut placed = Vec::new();
        while let Some(parent) = parents.pop() {
            let name = self.ledger.tree.name(parent);
            for (name, orphan) in self.workers[owner].waiting.take_children(name) {
                let is_wanted =
                    orphan.is_alive(now, &self.config) && self.ledger.known_to(owner, name).is_none();
                let Some(edge) = orphan.edge.filter(|_| is_wanted) else { continue };
                if self.place(owner, Some(parent), (&[name], &[edge.content]), &mut placed, now).is_ok()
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
        for &(shelf, copies) in &orphan.shelves {
            let holder = self.ledger.holder(owner, Role::Cache(shelf));
            let is_counted = shelf.confirmed && self.counts_copies(owner, shelf);
            self.ledger.add_copies(holder, span, is_counted.then_some(copies));
        }
        if orphan.is_announced(now, &self.config) {
            self.ledger.remember(owner, Recollection::Announced, span, now);
        } else if orphan.shelves.is_empty() {
            self.ledger.remember(owner, Recollection::Evicted, span, now);
        }
    }

    /// Only an engine's own stream announces each physical copy, and only on the device.
    fn counts_copies(&self, owner: Owner, shelf: Shelf) -> bool {
        shelf.tier == Tier::Npu && shelf.stream != StreamId::HTTP && self.workers[owner].options.count_copies
    }
}
