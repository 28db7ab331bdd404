//! A prompt's path through the tree, as bit masks that can be scanned for any holder.

use std::cell::Cell;
use std::ops::Range;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::ModelIndex;
use crate::bits;
use crate::ledger::Ledger;
use crate::lower_tier::{Audience, Backend};
use crate::tree::{Hold, Owner, Position, RunId, Tree};
use crate::types::event::Tier;
use crate::types::hash::ContentHash;

/// The part of the path that lies in one run.
pub struct Segment<'a> {
    number: usize,
    run: RunId,
    /// The position of its first block.
    pub start: usize,
    len: usize,
    holds: &'a [Hold],
    /// Workers are answered in order, so the holds of earlier ones are passed for good.
    passed: Cell<usize>,
}

impl<'a> Segment<'a> {
    /// The holds of this worker, and of all after it.
    #[inline]
    pub fn holds_from(&self, owner: Owner) -> &'a [Hold] {
        let mut holds = &self.holds[self.passed.get()..];
        let is_earlier = |hold: &Hold| hold.holder.owner() < owner;
        if holds.get(4).is_some_and(is_earlier) {
            holds = &holds[holds.partition_point(is_earlier)..];
        }
        while holds.first().is_some_and(is_earlier) {
            holds = &holds[1..];
        }
        self.passed.set(self.holds.len() - holds.len());
        holds
    }
}

/// What the pools of one audience hold of a path.
#[derive(Default)]
pub struct PoolBlocks {
    pub rows: SmallVec<PoolRow, 1>,
    /// Their connector looks a prompt up from block 0.
    pub from_start: bool,
}

/// The pool blocks of one cache group, or of none that is named.
pub struct PoolRow {
    pub group: Option<u8>,
    /// By segment: on CPU, and on disk. Later segments hold nothing.
    masks: Vec<[u64; 2]>,
}

impl PoolRow {
    #[inline]
    pub fn mask(&self, segment: &Segment, tier: Tier) -> u64 {
        self.masks.get(segment.number).map_or(0, |masks| masks[usize::from(tier == Tier::Disk)])
    }
}

impl PoolBlocks {
    fn add(&mut self, segment: usize, tier: Tier, group: Option<u8>, mask: u64) {
        let row = self.rows.iter().position(|row| row.group == group).unwrap_or_else(|| {
            self.rows.push(PoolRow { group, masks: Vec::with_capacity(16) });
            self.rows.len() - 1
        });
        let masks = &mut self.rows[row].masks;
        masks.resize(masks.len().max(segment + 1), [0; 2]);
        masks[segment][usize::from(tier == Tier::Disk)] |= mask;
    }
}

#[derive(Default)]
pub struct Path<'a> {
    segments: Vec<Segment<'a>>,
    pools: Vec<PoolBlocks>,
    audiences: HashMap<Audience, usize>,
}

impl<'a> Path<'a> {
    /// As much of a prompt as the tree has.
    pub fn new(index: &'a ModelIndex, contents: &'a [ContentHash]) -> Self {
        let (mut path, tree) = (Self::default(), index.ledger.tree());
        // By backend, which of `pools` it adds to; looked up once.
        let mut numbers: Vec<Option<Option<usize>>> = Vec::new();
        for (segment, part) in tree.descend(contents).enumerate() {
            path.push(tree, part.run, part.len);
            for hold in tree.holds(part.run).iter().rev().take_while(|hold| hold.holder.owner().is_pool()) {
                let (backend, plane) = (hold.holder.owner(), index.ledger.plane(hold.holder));
                let (Some(tier), Some(location)) = (plane.shown, plane.kind.location()) else { continue };
                numbers.resize(numbers.len().max(backend.index() + 1), None);
                let number =
                    numbers[backend.index()].get_or_insert_with(|| path.pool_for(index.pools.get(backend)?));
                if let Some(number) = *number {
                    path.pools[number].add(segment, tier, location.group, hold.mask);
                }
            }
        }
        path
    }

    /// From the root to a block, without the pools.
    pub fn ending_at(tree: &'a Tree, end: Position) -> Self {
        let mut path = Self::default();
        for part in tree.ascend(end).collect::<Vec<_>>().into_iter().rev() {
            path.push(tree, part.run, part.len);
        }
        path
    }

    fn push(&mut self, tree: &'a Tree, run: RunId, len: usize) {
        let (number, start) = (self.segments.len(), self.len());
        debug_assert_eq!(start, tree.depth(run), "a run knows how many blocks come before it");
        self.segments.push(Segment { number, run, start, len, holds: tree.holds(run), passed: Cell::new(0) });
    }

    fn pool_for(&mut self, backend: &Backend) -> Option<usize> {
        let number = *self.audiences.entry(backend.audience()?).or_insert_with(|| {
            self.pools.push(PoolBlocks::default());
            self.pools.len() - 1
        });
        self.pools[number].from_start |= backend.from_start;
        Some(number)
    }

    pub fn has_pools(&self) -> bool {
        !self.pools.is_empty()
    }

    pub fn pool(&self, audience: Audience) -> Option<&PoolBlocks> {
        self.audiences.get(&audience).map(|&number| &self.pools[number])
    }

    /// Where in the tree the first so many blocks end.
    pub fn position(&self, blocks: usize) -> Position {
        let Some(last) = blocks.checked_sub(1) else { return Position::ROOT };
        let segment = &self.segments[self.segment_at(last)];
        Position::new(segment.run, last - segment.start)
    }

    /// In blocks.
    pub fn len(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.start + segment.len)
    }

    /// By owner, how far each worker's device holds the path, in whatever group. One pass over the holds
    /// answers all workers, and stops with the last of them.
    pub fn device_ends(&self, ledger: &Ledger, workers: usize) -> Vec<u32> {
        let mut ends = vec![0; workers];
        for segment in &self.segments {
            let (start, beyond) = (segment.start as u32, !bits::below(segment.len));
            let (mut goes_on, mut previous, mut missing) = (false, usize::MAX, 0);
            for hold in segment.holds {
                let worker = hold.holder.owner().number();
                let Some(end) = ends.get_mut(worker) else { break };
                if *end >= start && ledger.is_shown_on_device(hold.holder) {
                    missing = !hold.mask & if previous == worker { missing } else { u64::MAX };
                    previous = worker;
                    *end = start + (missing | beyond).trailing_zeros();
                    goes_on |= missing & !beyond == 0;
                }
            }
            if !goes_on {
                break;
            }
        }
        ends
    }

    fn segment_at(&self, position: usize) -> usize {
        if position == 0 {
            0
        } else if position >= self.len() {
            self.segments.len()
        } else {
            self.segments.partition_point(|segment| segment.start + segment.len <= position)
        }
    }

    /// How far the blocks in `held` go on from `from` without a hole.
    #[inline]
    pub fn extent(&self, from: usize, held: impl Fn(&Segment) -> u64) -> usize {
        let mut end = from;
        for segment in &self.segments[self.segment_at(from)..] {
            let offset = end - segment.start;
            end += ((held(segment) >> offset).trailing_ones() as usize).min(segment.len - offset);
            if end < segment.start + segment.len {
                break;
            }
        }
        end
    }

    /// The last position of `within` that is in `chosen`.
    pub fn last(&self, within: Range<usize>, chosen: impl Fn(&Segment) -> u64) -> Option<usize> {
        let segments = self.segments.get(..=self.segment_at(within.end.checked_sub(1)?))?;
        segments.iter().rev().take_while(|segment| segment.start + segment.len > within.start).find_map(
            |segment| {
                let inside = bits::below((within.end - segment.start).min(segment.len))
                    & !bits::below(within.start.saturating_sub(segment.start));
                let mask = chosen(segment) & inside;
                (mask != 0).then(|| segment.start + bits::end(mask) - 1)
            },
        )
    }
}
