//! Engine hashes that already stand for another block: one worker's change of mind, or two workers' disagreement.

use hashbrown::{HashMap, HashSet};

use super::ModelIndex;
use crate::bits;
use crate::config::Time;
use crate::ledger::{PlaneKind, Remembered};
use crate::lower_tier::{Claim, Edge, Wait};
use crate::tree::{Owner, Position, Scope, Slot, Span};
use crate::types::event::{Skip, Tier};
use crate::types::hash::has_repeats;
use crate::types::hash::{ContentHash, EngineHash};

impl ModelIndex {
    /// Puts a worker's chain of blocks after `parent`. The caller must hold the `spans` that this fills.
    pub(super) fn place(
        &mut self,
        owner: Owner,
        parent: Option<Slot>,
        (hashes, contents): (&[EngineHash], &[ContentHash]),
        spans: &mut Vec<Span>,
        now: Time,
    ) -> Result<(), Skip> {
        if !self.ledger.tree().any_contested(hashes)
            && self.ledger.place(parent, (hashes, contents), Scope::SHARED, spans).is_ok()
        {
            return Ok(());
        }
        let tree = self.ledger.tree();
        let after = parent.map_or(Position::ROOT, |slot| tree.position(slot));
        let places = tree.existing(after, contents);
        if has_repeats(hashes) || self.includes_an_ancestor(owner, after, hashes) {
            return Err(Skip::Cycle);
        }
        for (at, &hash) in hashes.iter().enumerate() {
            self.make_room(owner, hash, places.get(at), now);
        }
        let scopes: Vec<_> = hashes
            .iter()
            .enumerate()
            .map(|(at, &hash)| self.scope_for(owner, hash, places.get(at)))
            .collect();
        let mut start = 0;
        for alike in scopes.chunk_by(PartialEq::eq) {
            let part = start..start + alike.len();
            start = part.end;
            let placed = self.ledger.place(parent, (&hashes[part.clone()], &contents[part]), alike[0], spans);
            assert!(placed.is_ok(), "room was made for every name");
        }
        Ok(())
    }

    fn includes_an_ancestor(&self, owner: Owner, of: Position, hashes: &[EngineHash]) -> bool {
        let tree = self.ledger.tree();
        let mut known = hashes.iter().filter_map(|&hash| self.ledger.known_to(owner, hash)).peekable();
        known.peek().is_some() && {
            let above: HashMap<_, _> = tree.ascend(of).map(|segment| (segment.run, segment.len)).collect();
            known
                .map(|known| tree.position(known.slot))
                .any(|at| above.get(&at.run()).is_some_and(|&len| at.offset() < len))
        }
    }

    /// Frees a hash of every other place, but for one that another worker has given it.
    fn make_room(&mut self, owner: Owner, hash: EngineHash, place: Option<&Position>, now: Time) {
        if let Some(known) = self.ledger.known_to(owner, hash) {
            if place == Some(&self.ledger.tree().position(known.slot)) {
                return;
            }
            self.displace(owner, known.slot, now);
        }
        for scope in [Scope::SHARED, Scope::private(owner)] {
            let tree = self.ledger.tree();
            if let Some(slot) = tree.find(hash, scope).filter(|&slot| place != Some(&tree.position(slot))) {
                // A pool's block could now be either of the two.
                let void = self
                    .ledger
                    .all_holds(slot.span(), |holder, &kind| holder.is_pool() || kind == PlaneKind::Retired);
                self.ledger.remove_all(&void);
            }
        }
    }

    fn scope_for(&self, owner: Owner, hash: EngineHash, place: Option<&Position>) -> Scope {
        let tree = self.ledger.tree();
        match (self.ledger.known_to(owner, hash), tree.find(hash, Scope::SHARED)) {
            (Some(known), _) => tree.scope(known.slot.lane()),
            (None, Some(slot)) if place != Some(&tree.position(slot)) => Scope::private(owner),
            _ => Scope::SHARED,
        }
    }

    /// Takes a hash's place from a worker. If the device held it there, the hash now means another block.
    /// If a lower tier did, the block and its descendants were only misplaced, and wait for the right place.
    /// If it was merely remembered, either may be so, and the descendants are dropped.
    pub(super) fn displace(&mut self, owner: Owner, slot: Slot, now: Time) {
        let holds = self.ledger.owner_holds(owner, slot.span(), |_| true);
        let kinds = || holds.iter().map(|hold| self.ledger.plane(hold.holder).kind);
        let on_device =
            kinds().any(|kind| kind.location().is_some_and(|location| location.tier == Tier::Npu));
        let below = kinds()
            .any(|kind| kind.location().is_some() || kind == PlaneKind::Remembered(Remembered::Announced));
        if on_device {
            return self.ledger.remove_all(&holds);
        }
        let descendants = self.descendants(owner, slot);
        if !below {
            for slot in descendants.into_iter().map(|(slot, _)| slot).rev().chain([slot]) {
                self.ledger.remove_all(&self.ledger.owner_holds(owner, slot.span(), |_| true));
            }
            return;
        }
        self.unplace(owner, slot, None, now);
        for (slot, edge) in descendants {
            self.unplace(owner, slot, Some(edge), now);
        }
    }

    fn descendants(&self, owner: Owner, of: Slot) -> Vec<(Slot, Edge)> {
        let tree = self.ledger.tree();
        let (mut hashes, mut found) = (HashSet::<EngineHash>::from_iter([tree.hash(of)]), Vec::new());
        let mut runs = vec![(tree.run_of(of.lane()), of.span().mask, !bits::below(of.offset() + 1))];
        while let Some((run, mut moved, searched)) = runs.pop() {
            let holds = self.ledger.run_holds(owner, run, searched, |&kind| kind != PlaneKind::Retired);
            let mut slots: Vec<_> = holds.iter().flat_map(|hold| hold.span().slots()).collect();
            slots.sort_by_key(|slot| slot.offset());
            for slot in slots {
                if let Some(parent) = tree.parent_hash(slot).filter(|parent| hashes.contains(parent))
                    && hashes.insert(tree.hash(slot))
                {
                    found.push((
                        slot,
                        Edge { parent, content: tree.content(tree.position(slot)), firm: false },
                    ));
                    moved |= slot.span().mask;
                }
            }
            runs.extend(
                tree.children(run)
                    .filter(|&(_, fork)| bits::has(moved, fork))
                    .map(|(child, _)| (child, 0, u64::MAX)),
            );
        }
        found
    }

    /// Turns a placed block into a waiting one. Pools follow it, unless another worker vouches for its place.
    fn unplace(&mut self, owner: Owner, slot: Slot, edge: Option<Edge>, now: Time) {
        let hash = self.ledger.tree().hash(slot);
        let mut holds = self.ledger.all_holds(slot.span(), |_, &kind| kind != PlaneKind::Retired);
        if holds.iter().any(|hold| hold.holder.owner() != owner && !hold.holder.owner().is_pool()) {
            holds.retain(|hold| hold.holder.owner() == owner);
        }
        let orphan = self.workers[owner].waiting.entry(hash, edge, now);
        orphan.remember(now);
        for hold in &holds {
            let (holder, plane) = (hold.holder.owner(), self.ledger.plane(hold.holder));
            match plane.kind {
                PlaneKind::Cache(location) if holder == owner => {
                    let spare =
                        plane.copies.iter().find(|&(copied, _)| copied == slot).map_or(0, |(_, count)| count);
                    orphan.locations.push((location, spare.saturating_add(1)));
                }
                PlaneKind::Cache(location) if location.confirmed => self
                    .pending
                    .add(hash, Wait { pool: holder, tier: location.tier, group: location.group, since: now }),
                PlaneKind::Remembered(Remembered::Announced) => orphan.claim(Claim::Announced, now),
                _ => {}
            }
        }
        self.ledger.remove_all(&holds);
    }
}
