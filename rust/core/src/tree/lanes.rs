//! Lanes: recording the engine hashes of blocks, and finding a block by its engine hash.

use super::ids::RUN_BLOCKS;
use super::runs::Stretch;
use super::table::{Key, Table};
use super::{LaneId, Position, RunId, Scope, Slot, Span, Tree, common_prefix, extend, truncate};
use crate::bits;
use crate::types::hash::{ContentHash, EngineHash};

/// About as many cache misses as a core keeps in flight.
const PREFETCHED_HASHES: usize = 16;

/// A chain of hashes beside a run: each is the parent of the next.
#[derive(Default)]
pub(super) struct Lane {
    pub hashes: Vec<EngineHash>,
    /// The hash before the first; meaningless at the root.
    pub parent: EngineHash,
    /// The offsets whose hashes are in the table.
    pub listed: u64,
    pub run: RunId,
    /// The lane that had the parent's hash when this one was made. It may be stale, so it only saves lookups.
    pub above: LaneId,
    pub scope: Scope,
    /// The offset of the first hash.
    pub first: u8,
}

impl Lane {
    fn from(&self, offset: usize) -> &[EngineHash] {
        &self.hashes[offset - usize::from(self.first)..]
    }

    /// Computes the table keys of the hashes at these offsets, and prefetches their buckets.
    #[inline]
    fn prefetch_keys(&self, mask: u64, table: &Table, keys: &mut [Key; RUN_BLOCKS]) {
        for offset in bits::each(mask) {
            keys[offset] = Key::new(self.hashes[offset - usize::from(self.first)].0, self.scope.0);
            table.prefetch(keys[offset]);
        }
    }

    fn has(&self, slot: Slot, hash: EngineHash, scope: Scope) -> bool {
        self.scope == scope && self.from(slot.offset())[0] == hash
    }

    fn trim(&mut self) {
        truncate(&mut self.hashes, bits::end(self.listed) - usize::from(self.first));
    }
}

/// A hash already stands for another block.
pub struct Clash;

impl Tree {
    pub fn find(&self, hash: EngineHash, scope: Scope) -> Option<Slot> {
        let is_it = |slot| self.lanes[Slot(slot).lane()].has(Slot(slot), hash, scope);
        self.slots.find(Key::new(hash.0, scope.0), is_it).map(Slot)
    }

    /// As `find` in the shared scope, but first tries the lane that is likely to have the hash.
    pub fn find_near(&self, hash: EngineHash, likely: Option<LaneId>) -> Option<Slot> {
        let within = |id| {
            let lane = &self.lanes[id];
            let offset = usize::from(lane.first) + lane.hashes.iter().rposition(|&held| held == hash)?;
            (lane.scope == Scope::SHARED && bits::has(lane.listed, offset)).then(|| Slot::new(id, offset))
        };
        likely.and_then(within).or_else(|| self.find(hash, Scope::SHARED))
    }

    /// Where an eviction is likely to go on, if it has come up to the start of this span's lane.
    pub fn lane_above(&self, span: Span) -> Option<LaneId> {
        let lane = &self.lanes[span.lane];
        bits::has(span.mask, lane.first.into()).then_some(lane.above)
    }

    pub fn is_contested(&self, hash: EngineHash) -> bool {
        self.contested.contains_key(&hash)
    }

    pub fn any_contested(&self, hashes: &[EngineHash]) -> bool {
        !self.contested.is_empty() && hashes.iter().any(|&hash| self.is_contested(hash))
    }

    pub fn uncontested(&self, span: Span) -> Span {
        if self.contested.is_empty() {
            return span;
        }
        let contested = span.slots().filter(|&slot| self.is_contested(self.hash(slot)));
        span.within(!contested.fold(0, |mask, slot| mask | slot.span().mask))
    }

    pub fn hash(&self, slot: Slot) -> EngineHash {
        self.lanes[slot.lane()].from(slot.offset())[0]
    }

    /// The hash of the block before this one, unless it begins a prompt.
    pub fn parent_hash(&self, slot: Slot) -> Option<EngineHash> {
        let lane = &self.lanes[slot.lane()];
        if slot.offset() > usize::from(lane.first) {
            return Some(lane.from(slot.offset() - 1)[0]);
        }
        (self.parent(self.position(slot)) != Position::ROOT).then_some(lane.parent)
    }

    pub fn position(&self, slot: Slot) -> Position {
        Position::new(self.run_of(slot.lane()), slot.offset())
    }

    pub fn run_of(&self, lane: LaneId) -> RunId {
        self.lanes[lane].run
    }

    pub fn scope(&self, lane: LaneId) -> Scope {
        self.lanes[lane].scope
    }

    pub fn lane_start(&self, lane: LaneId) -> Slot {
        Slot::new(lane, self.lanes[lane].first.into())
    }

    /// The slots of a lane that someone holds.
    pub fn listed(&self, lane: LaneId) -> Span {
        Span { lane, mask: self.lanes[lane].listed }
    }

    /// The slots of the leading `hashes`, the first of which is at `start`, while they are neighbours in
    /// its lane and among `allowed`. Engines store downwards and evict upwards, so both are followed.
    pub fn neighbours(&self, start: Slot, hashes: &[EngineHash], allowed: u64) -> Span {
        let lane = &self.lanes[start.lane()];
        let offset = start.offset();
        let down = common_prefix(lane.from(offset), hashes).min((allowed >> offset).trailing_ones() as usize);
        if down > 1 {
            return Span { lane: start.lane(), mask: bits::range(offset, down) };
        }
        let above = lane.hashes[..=offset - usize::from(lane.first)].iter().rev();
        let equal = above.zip(hashes).take_while(|(held, hash)| held == hash).count();
        let up = equal.min((allowed << (63 - offset)).leading_ones() as usize);
        Span { lane: start.lane(), mask: bits::range(offset + 1 - up, up) }
    }

    /// Puts a chain of blocks after `parent`, or after the last of `spans`, and adds their slots to
    /// `spans`. The caller must then hold them. On a clash all of `spans` is undone.
    pub fn place(
        &mut self,
        parent: Option<Slot>,
        (mut hashes, mut contents): (&[EngineHash], &[ContentHash]),
        scope: Scope,
        spans: &mut Vec<Span>,
    ) -> Result<(), Clash> {
        debug_assert_eq!(hashes.len(), contents.len());
        let mut previous = spans.last().map(|span| span.last()).or(parent);
        while !hashes.is_empty() {
            let after = previous.map_or(Position::ROOT, |slot| self.position(slot));
            let Stretch { start, len } = self.follow(after, contents).unwrap_or_else(|| {
                // New blocks have new hashes, whose buckets can be on their way while the run is made.
                hashes
                    .iter()
                    .take(PREFETCHED_HASHES)
                    .for_each(|hash| self.slots.prefetch(Key::new(hash.0, scope.0)));
                self.grow(after, contents)
            });

            let mut written = 0;
            while written < len {
                let at = Position::new(start.run(), start.offset() + written);
                let Some(lane) = self.lane_for(hashes[written], at, previous, scope) else {
                    spans.drain(..).for_each(|span| self.unlist_unheld(span));
                    self.prune(start.run());
                    return Err(Clash);
                };
                let span = self.write(Slot::new(lane, at.offset()), &hashes[written..len]);
                written += bits::count(span.mask);
                previous = Some(span.last());
                spans.push(span);
            }
            (hashes, contents) = (&hashes[len..], &contents[len..]);
        }
        Ok(())
    }

    /// The lane in which `hash` stands at `at` or may be written there; none if it stands elsewhere.
    fn lane_for(
        &mut self,
        hash: EngineHash,
        at: Position,
        previous: Option<Slot>,
        scope: Scope,
    ) -> Option<LaneId> {
        let continued = previous.map(Slot::lane).filter(|&id| {
            let lane = &self.lanes[id];
            let fits = || lane.from(at.offset()).first().is_none_or(|&next| next == hash);
            lane.run == at.run() && lane.scope == scope && fits()
        });
        if continued.is_some_and(|id| bits::has(self.lanes[id].listed, at.offset())) {
            return continued;
        }
        if let Some(slot) = self.find(hash, scope) {
            return (self.position(slot) == at).then_some(slot.lane());
        }
        continued.or_else(|| {
            let parent = previous.map_or_default(|slot| self.hash(slot));
            Some(self.lanes.add(Lane {
                parent,
                above: previous.map_or(0, Slot::lane),
                run: at.run(),
                scope,
                first: at.offset() as u8,
                ..Lane::default()
            }))
        })
    }

    /// Writes as many of `hashes` from `start` on as this lane can take, and at least the first.
    fn write(&mut self, start: Slot, hashes: &[EngineHash]) -> Span {
        let lane = &mut self.lanes[start.lane()];
        let present = lane.from(start.offset());
        let mut count = common_prefix(present, hashes);
        if count == present.len() && count < hashes.len() {
            extend(&mut lane.hashes, &hashes[count..]);
            count = hashes.len();
        }
        let span = Span { lane: start.lane(), mask: bits::range(start.offset(), count) };
        let fresh = span.within(!lane.listed);
        if fresh.mask == 0 {
            return span;
        }
        let stopped_at = self.list(fresh);
        self.lanes[start.lane()].trim();
        span.within(bits::below(stopped_at))
    }

    /// Enters hashes in the table, up to the first that is there already, and returns that one's offset.
    pub(super) fn list(&mut self, span: Span) -> usize {
        let (lanes, contested) = (&self.lanes, &mut self.contested);
        let lane = &lanes[span.lane];
        let (table, mut keys) = (&mut self.slots, [Key::default(); RUN_BLOCKS]);
        lane.prefetch_keys(span.mask, table, &mut keys);
        bits::each(span.mask).for_each(|offset| table.prefetch_entry(keys[offset], true));
        let is_taken = |&offset: &usize| {
            let is_it = |other| lanes[Slot(other).lane()].has(Slot(other), lane.from(offset)[0], lane.scope);
            !table.insert(keys[offset], Slot::new(span.lane, offset).0, is_it)
        };
        let stopped_at = bits::each(span.mask).find(is_taken).unwrap_or(RUN_BLOCKS);
        if lane.scope != Scope::SHARED {
            for offset in bits::each(span.mask & bits::below(stopped_at)) {
                *contested.entry(lane.from(offset)[0]).or_default() += 1;
            }
        }
        debug_assert_eq!(lane.listed & span.mask, 0, "a hash is listed once");
        self.lanes[span.lane].listed |= span.mask & bits::below(stopped_at);
        stopped_at
    }

    /// Takes out of the table those hashes of `span` that no hold covers.
    pub(super) fn unlist_unheld(&mut self, span: Span) {
        let lane = &self.lanes[span.lane];
        let mut unheld = span.mask & lane.listed;
        for hold in self.runs[lane.run].holds.iter().filter(|hold| hold.lane == span.lane) {
            unheld &= !hold.mask;
            if unheld == 0 {
                break;
            }
        }
        if unheld == 0 {
            return;
        }
        let mut keys = [Key::default(); RUN_BLOCKS];
        lane.prefetch_keys(unheld, &self.slots, &mut keys);
        for offset in bits::each(unheld) {
            self.slots.remove(keys[offset], Slot::new(span.lane, offset).0);
        }
        if lane.scope != Scope::SHARED {
            for offset in bits::each(unheld) {
                let places = self.contested.entry(lane.from(offset)[0]);
                places.and_replace_entry_with(|_, count| (count > 1).then(|| count - 1));
            }
        }
        let lane = &mut self.lanes[span.lane];
        lane.listed &= !unheld;
        if lane.listed == 0 {
            self.lanes.remove(span.lane);
        } else {
            lane.trim();
        }
    }
}
