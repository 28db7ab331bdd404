//! The tree, and what each of its holders stands for.
//!
//! Every owner has a few *planes*: its device tier, its CPU tier, the blocks that it has evicted, and so
//! on. Giving a plane another kind changes all its blocks at once, so a clear, a gap or a departure costs
//! nothing until the sweep comes by.

mod copies;
mod planes;
mod remembered;
mod snapshot;
#[cfg(test)]
mod tests;

use smallvec::SmallVec;

pub use self::planes::{Account, Location, Plane, PlaneKind};
pub use self::remembered::Remembered;
pub use self::snapshot::LedgerSnapshot;
use crate::bits;
use crate::config::Time;
use crate::tree::{Clash, Hold, Holder, LaneId, Owner, RunId, Scope, Slot, Span, Tree, owned_by};
use crate::types::event::StreamId;
use crate::types::hash::{ContentHash, EngineHash};

#[derive(Default)]
pub struct Ledger {
    /// Holds are changed through the ledger alone, which counts them.
    tree: Tree,
    /// Of workers, and of pools.
    accounts: [Vec<Account>; 2],
    /// By worker, a bit for each of its first 64 planes that queries see on the device. A query asks that of
    /// every hold, and this spares it the account.
    device_planes: Vec<u64>,
}

/// The slot of an engine hash, and all the offsets of that lane which the same owners hold or remember.
#[derive(Clone, Copy)]
pub struct Known {
    pub slot: Slot,
    pub mask: u64,
}

pub type Holds = SmallVec<Hold, 4>;

impl Ledger {
    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Gives a chain of blocks their slots. The caller must then hold all of `spans`.
    pub fn place(
        &mut self,
        parent: Option<Slot>,
        blocks: (&[EngineHash], &[ContentHash]),
        scope: Scope,
        spans: &mut Vec<Span>,
    ) -> Result<(), Clash> {
        self.tree.place(parent, blocks, scope, spans)
    }

    /// Gives blocks to a holder, and returns those that it had.
    pub fn add(&mut self, holder: Holder, span: Span, stamp: u64) -> u64 {
        debug_assert!(
            self.plane(holder).kind != PlaneKind::Retired || span.mask == 0,
            "a retired plane takes no blocks"
        );
        debug_assert!(
            span.mask == 0 || span == self.tree.listed(span.lane).within(span.mask),
            "only placed blocks are held"
        );
        let had = self.tree.hold(holder, span, stamp);
        self.plane_mut(holder).blocks += bits::count(span.mask & !had);
        had
    }

    /// Adds so many copies of each block, or without a count just makes sure that it is held.
    pub fn add_copies(&mut self, holder: Holder, span: Span, count: Option<u32>) {
        let had = self.add(holder, span, 0);
        if let Some(count) = count.filter(|&count| count > 1 || had != 0) {
            let copies = &mut self.plane_mut(holder).copies;
            copies.add(span.within(had), count);
            copies.add(span.within(!had), count.saturating_sub(1));
        }
    }

    /// Leaves a single copy of each of the owner's blocks that begins a prompt.
    pub fn forget_first_block_copies(&mut self, owner: Owner) {
        for plane in 0..self.account(owner).planes.len() {
            let holder = Holder::new(owner, plane);
            let copied = self.plane(holder).copies.iter().map(|(slot, _)| slot);
            let first: Vec<_> = copied.filter(|&slot| self.tree.parent_hash(slot).is_none()).collect();
            for slot in first {
                self.plane_mut(holder).copies.forget(slot.span());
            }
        }
    }

    /// Takes blocks, with all their copies, from a holder.
    pub fn remove(&mut self, holder: Holder, span: Span) {
        let had = self.tree.release(holder, span);
        let plane = self.plane_mut(holder);
        plane.blocks -= bits::count(had);
        plane.copies.forget(span.within(had));
    }

    pub fn remove_all(&mut self, holds: &[Hold]) {
        for hold in holds {
            self.remove(hold.holder, hold.span());
        }
    }

    pub fn transfer(&mut self, hold: &Hold, to: Holder, stamp: u64) {
        self.add(to, hold.span(), stamp);
        if hold.holder != to {
            self.remove(hold.holder, hold.span());
        }
    }

    /// Takes blocks from the chosen locations, and remembers them. At a location of the `counted` stream only
    /// one copy of each goes. Returns the blocks that were there.
    pub fn evict(
        &mut self,
        owner: Owner,
        span: Span,
        chosen: impl Fn(&Location) -> bool,
        counted: Option<StreamId>,
        now: Time,
    ) -> u64 {
        let mut found = 0;
        for hold in self.owner_holds(owner, span, |kind| kind.location().is_some_and(&chosen)) {
            found |= hold.mask;
            let plane = self.plane_mut(hold.holder);
            let is_counted = plane.kind.location().map(|location| location.stream) == counted;
            let gone =
                hold.span().within(if is_counted { !plane.copies.spend(hold.span()) } else { u64::MAX });
            if gone.mask != 0 {
                self.remember(owner, Remembered::Evicted, gone, now);
                self.remove(hold.holder, gone);
            }
        }
        found
    }

    /// The parts of `span` that an owner holds in the chosen kinds.
    pub fn owner_holds(&self, owner: Owner, span: Span, chosen: impl Fn(&PlaneKind) -> bool) -> Holds {
        let holds = owned_by(self.tree.holds_beside(span.lane), owner).iter();
        self.choose(holds.filter(|hold| hold.lane == span.lane), span.mask, |_, kind| chosen(kind))
    }

    /// The parts of `span` that anyone holds in the chosen kinds.
    pub fn all_holds(&self, span: Span, chosen: impl Fn(Owner, &PlaneKind) -> bool) -> Holds {
        let holds = self.tree.holds_beside(span.lane).iter();
        self.choose(holds.filter(|hold| hold.lane == span.lane), span.mask, chosen)
    }

    /// The offsets in `mask` of a run that an owner holds in the chosen kinds, under whatever hashes.
    pub fn run_holds(
        &self,
        owner: Owner,
        run: RunId,
        mask: u64,
        chosen: impl Fn(&PlaneKind) -> bool,
    ) -> Holds {
        self.choose(owned_by(self.tree.holds(run), owner).iter(), mask, |_, kind| chosen(kind))
    }

    fn choose<'a>(
        &self,
        holds: impl Iterator<Item = &'a Hold>,
        mask: u64,
        chosen: impl Fn(Owner, &PlaneKind) -> bool,
    ) -> Holds {
        let mut parts = Holds::new();
        for hold in holds {
            if hold.mask & mask != 0 && chosen(hold.holder.owner(), &self.plane(hold.holder).kind) {
                parts.push(Hold { mask: hold.mask & mask, ..*hold });
            }
        }
        parts
    }

    /// What a hash means to a worker, who goes by its own events alone.
    pub fn known_to(&self, owner: Owner, hash: EngineHash) -> Option<Known> {
        self.known_near(owner, hash, None)
    }

    /// The same, and quicker if the hash is in that lane.
    pub fn known_near(&self, owner: Owner, hash: EngineHash, likely: Option<LaneId>) -> Option<Known> {
        let tree = &self.tree;
        let known = |slot: Slot| self.known(slot, owned_by(tree.holds_beside(slot.lane()), owner).iter());
        let private = || tree.is_contested(hash).then(|| tree.find(hash, Scope::private(owner)))?;
        tree.find_near(hash, likely).and_then(known).or_else(|| private().and_then(known))
    }

    /// What a hash means to the chosen owners, unless workers disagree about it.
    pub fn agreed(&self, hash: EngineHash, chosen: impl Fn(Owner) -> bool) -> Option<Known> {
        let slot = self.tree.find(hash, Scope::SHARED)?;
        let holds = self.tree.holds_beside(slot.lane()).iter();
        let Known { mask, .. } = self.known(slot, holds.filter(|hold| chosen(hold.holder.owner())))?;
        let mask = self.tree.uncontested(Span { lane: slot.lane(), mask }).mask;
        bits::has(mask, slot.offset()).then_some(Known { slot, mask })
    }

    fn known<'a>(&self, slot: Slot, holds: impl Iterator<Item = &'a Hold>) -> Option<Known> {
        let mask = self.live_mask(slot.lane(), holds);
        bits::has(mask, slot.offset()).then_some(Known { slot, mask })
    }

    fn live_mask<'a>(&self, lane: LaneId, holds: impl Iterator<Item = &'a Hold>) -> u64 {
        holds.filter(|hold| hold.lane == lane).fold(0, |mask, hold| {
            let adds = hold.mask & !mask != 0 && self.plane(hold.holder).kind != PlaneKind::Retired;
            if adds { mask | hold.mask } else { mask }
        })
    }

    /// Recounts every plane's blocks. It reads the whole tree, so it is for assertions.
    pub fn counts_agree(&self) -> bool {
        let mut counts = hashbrown::HashMap::<Holder, usize>::new();
        for hold in (0..self.tree.run_bound()).flat_map(|run| self.tree.holds(run)) {
            *counts.entry(hold.holder).or_default() += bits::count(hold.mask);
        }
        self.accounts().all(|(owner, account)| {
            let counted = |plane| counts.get(&Holder::new(owner, plane)).copied().unwrap_or_default();
            account.planes.iter().enumerate().all(|(at, plane)| plane.blocks == counted(at))
        })
    }

    /// Drops a run's retired holds, and merges planes that have come to be of one kind. Returns how many blocks
    /// that touched.
    pub fn sweep(&mut self, run: RunId) -> usize {
        let is_stale = |hold: &&Hold| self.account(hold.holder.owner()).is_stale(hold.holder.plane());
        let stale: Holds = self.tree.holds(run).iter().filter(is_stale).copied().collect();
        for hold in stale.iter().rev() {
            match self.plane(hold.holder).kind {
                PlaneKind::Retired => self.remove(hold.holder, hold.span()),
                kind => {
                    let heir = self.holder(hold.holder.owner(), kind);
                    self.transfer(hold, heir, hold.stamp);
                }
            }
        }
        stale.iter().map(|hold| bits::count(hold.mask)).sum()
    }
}
