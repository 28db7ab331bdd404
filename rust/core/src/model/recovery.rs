//! Gaps, restarts and dropped connections, and how traffic confirms blocks again.

use super::{ModelIndex, Source};
use crate::bits;
use crate::config::Time;
use crate::ledger::{Known, Location, PlaneKind};
use crate::lower_tier::OwnTiers;
use crate::tree::{Owner, Span};
use crate::types::event::{Attention, StreamId};
use crate::types::hash::EngineHash;

impl ModelIndex {
    pub fn set_away(&mut self, owner: Owner, stream: StreamId, away: bool) {
        self.ledger.set_away(owner, stream, away);
    }

    /// Keeps a stream's blocks, but reports them no more.
    pub fn unconfirm(&mut self, owner: Owner, stream: StreamId, now: Time) {
        self.relocate(owner, now, |location| {
            if location.stream == stream {
                Location { confirmed: false, clears: 0, ..location }
            } else {
                location
            }
        });
    }

    /// Gives each of an owner's locations another meaning, for placed and waiting blocks alike.
    pub(super) fn relocate(&mut self, owner: Owner, now: Time, change: impl Fn(Location) -> Location) {
        self.ledger.recast(owner, |plane| {
            plane.kind.location().map_or(plane.kind, |&location| PlaneKind::Cache(change(location)))
        });
        if !owner.is_pool() {
            self.workers[owner].waiting.relocate(|location| Some(change(location)), now);
        }
    }

    /// Drops a stream's blocks. If the engine itself is new, what its hashes and groups meant goes too.
    pub fn forget(&mut self, owner: Owner, stream: StreamId, is_new_engine: bool, now: Time) {
        self.ledger.set_away(owner, stream, false);
        self.ledger.recast(owner, |plane| match plane.kind {
            PlaneKind::Cache(location) if location.stream == stream => PlaneKind::Retired,
            PlaneKind::Remembered(_) | PlaneKind::Cleared(_) if is_new_engine => PlaneKind::Retired,
            kind => kind,
        });
        let is_empty = self.ledger.account(owner).blocks(|plane| plane.kind != PlaneKind::Retired) == 0;
        let worker = &mut self.workers[owner];
        if !is_new_engine {
            return worker.waiting.relocate(|location| (location.stream != stream).then_some(location), now);
        }
        (worker.waiting, worker.habits) = Default::default();
        if is_empty {
            (worker.groups, worker.own_tiers) = (worker.groups.unlearned(), OwnTiers::default());
        }
        self.worker_order.take();
    }

    /// A full-attention device store shows that the engine holds the whole prefix up to its parent. That
    /// matters where we may know too little: after lost batches, and where repeats hide true copies.
    ///
    /// Going up the prefix costs too much for each decoded block, so those do it only if the parent is missing.
    pub(super) fn confirm_prefix(
        &mut self,
        source: &Source,
        location: Location,
        parent: EngineHash,
        is_prefill: bool,
    ) {
        let owner = source.owner;
        let Some(known) = self.ledger.known_to(owner, parent) else {
            if let Some(lent) = self.ledger.agreed(parent, |_| true).filter(|_| !source.complete) {
                self.borrow_prefix(source, location, lent);
            }
            return;
        };
        let held = PlaneKind::Cache(location);
        if is_prefill || self.ledger.owner_holds(owner, known.slot.span(), |&kind| kind == held).is_empty() {
            let spans = self.hash_chain(known, |hash| self.ledger.known_to(owner, hash));
            self.hold_prefix(owner, location, &spans);
        }
    }

    /// Makes sure that a full-attention group holds these blocks. Other hashes at the same places stay in doubt:
    /// they may be those of an engine that has restarted unseen, and no removal would ever name them.
    fn hold_prefix(&mut self, owner: Owner, location: Location, spans: &[Span]) {
        let groups = &self.workers[owner].groups;
        let Some(Ok(stride)) =
            location.group.and_then(|index| groups.find(index)).map(|group| groups.stride(group))
        else {
            return;
        };
        let holder = self.ledger.holder(owner, PlaneKind::Cache(location));
        let doubted = PlaneKind::Cache(Location { confirmed: false, ..location });
        for span in spans {
            let tree = self.ledger.tree();
            let span = span.within(bits::strided(tree.depth(tree.run_of(span.lane)), stride));
            self.ledger.add(holder, span, 0);
            self.ledger.remove_all(&self.ledger.owner_holds(owner, span, |&kind| kind == doubted));
        }
    }

    /// Takes over another worker's hashes for the prefix, without which its removals could not be followed.
    fn borrow_prefix(&mut self, source: &Source, location: Location, end: Known) {
        let spans = self.hash_chain(end, |hash| self.ledger.agreed(hash, |_| true));
        // First, since a block that waited brings its copies, and the borrowed one is among them.
        self.attach_waiting(source.owner, &spans, source.now);
        let groups = self.workers[source.owner].groups.followed().map(|(group, _)| *group);
        let full: Vec<_> = groups.filter(|group| group.attention == Attention::Full).collect();
        for group in full {
            self.hold_prefix(source.owner, Location { group: Some(group.index), ..location }, &spans);
        }
    }

    /// The chain of engine hashes that ends in `end`, up to the first that `look_up` does not know.
    fn hash_chain(&self, end: Known, look_up: impl Fn(EngineHash) -> Option<Known>) -> Vec<Span> {
        let tree = self.ledger.tree();
        let up_to = |Known { slot, mask }| {
            let first = bits::end(!mask & bits::below(slot.offset()));
            Span { lane: slot.lane(), mask: bits::below(slot.offset() + 1) & !bits::below(first) }
        };
        let above = |span: &Span| {
            let start =
                Some(tree.lane_start(span.lane)).filter(|start| bits::has(span.mask, start.offset()))?;
            let parent = look_up(tree.parent_hash(start)?)?;
            (tree.position(parent.slot) == tree.parent(tree.position(start))).then(|| up_to(parent))
        };
        std::iter::successors(Some(up_to(end)), above).collect()
    }
}
