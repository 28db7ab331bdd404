//! Gaps, restarts and dropped connections, and how traffic confirms blocks again.

use super::{ModelIndex, Source};
use crate::bits;
use crate::config::Time;
use crate::ledger::{Location, PlaneKind};
use crate::lower_tier::Waiting;
use crate::tree::{Owner, Slot, Span};
use crate::types::event::{Attention, StreamId};
use crate::types::hash::EngineHash;

impl ModelIndex {
    pub fn set_away(&mut self, owner: Owner, stream: StreamId, away: bool) {
        self.ledger.set_away(owner, stream, away);
    }

    /// Keeps a stream's blocks, but reports them no more.
    pub fn unconfirm(&mut self, owner: Owner, stream: StreamId, now: Time) {
        let doubted = |location: Location| Location {
            confirmed: location.confirmed && location.stream != stream,
            ..location
        };
        self.ledger.recast(owner, |plane| {
            plane.kind.location().map_or(plane.kind, |&location| PlaneKind::Cache(doubted(location)))
        });
        if !owner.is_pool() {
            self.workers[owner].waiting.relocate(|location| Some(doubted(location)), now);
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
        worker.waiting = Waiting::default();
        if is_empty {
            worker.groups = worker.groups.unlearned();
            self.worker_order.take();
        }
    }

    /// A full-attention device store shows that the engine holds the whole prefix up to its parent.
    pub(super) fn confirm_prefix(&mut self, source: &Source, location: Location, parent: EngineHash) {
        let owner = source.owner;
        let Some(known) = self.ledger.known_to(owner, parent) else {
            if let Some(lent) = self.ledger.agreed(parent, |_| true) {
                self.borrow_prefix(source, location, lent.slot);
            }
            return;
        };
        let doubted = PlaneKind::Cache(Location { confirmed: false, ..location });
        if !self.ledger.owner_holds(owner, known.slot.span(), |&kind| kind == doubted).is_empty() {
            self.confirm_path(owner, location, known.slot);
        }
    }

    fn confirm_path(&mut self, owner: Owner, location: Location, end: Slot) {
        let doubted = PlaneKind::Cache(Location { confirmed: false, ..location });
        let holder = self.ledger.holder(owner, PlaneKind::Cache(location));
        let tree = self.ledger.tree();
        for segment in tree.ascend(tree.position(end)).collect::<Vec<_>>() {
            for hold in
                self.ledger.run_holds(owner, segment.run, bits::below(segment.len), |&kind| kind == doubted)
            {
                self.ledger.transfer(&hold, holder, 0);
            }
        }
    }

    /// Takes over another worker's hashes for the prefix, without which its removals could not be followed.
    fn borrow_prefix(&mut self, source: &Source, location: Location, end: Slot) {
        let spans = self.hash_chain(end);
        // First, since a block that waited brings its copies, and the borrowed one is among them.
        self.attach_waiting(source.owner, &spans, source.now);
        let followed = self.workers[source.owner].groups.followed();
        let full: Vec<_> = followed
            .filter(|(group, _)| group.attention == Attention::Full)
            .map(|(group, stride)| (group.index, stride))
            .collect();
        for (index, stride) in full {
            let location = Location { group: Some(index), ..location };
            let holder = self.ledger.holder(source.owner, PlaneKind::Cache(location));
            for span in &spans {
                let tree = self.ledger.tree();
                let span = span.within(bits::strided(tree.depth(tree.run_of(span.lane)), stride));
                self.ledger.add(holder, span, 0);
            }
            self.confirm_path(source.owner, location, end);
        }
    }

    /// The chain of undisputed hashes that ends in `end`, as far up as it is known.
    fn hash_chain(&self, end: Slot) -> Vec<Span> {
        let tree = self.ledger.tree();
        let above = |slot: &Slot| {
            let start = tree.lane_start(slot.lane());
            let parent = self.ledger.agreed(tree.parent_hash(start)?, |_| true)?.slot;
            (tree.position(parent) == tree.parent(tree.position(start))).then_some(parent)
        };
        let up_to =
            |slot: Slot| tree.uncontested(tree.listed(slot.lane()).within(bits::below(slot.offset() + 1)));
        std::iter::successors(Some(end), above).map(up_to).collect()
    }
}
