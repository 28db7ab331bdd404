//! A prompt's path through the tree, as bit masks that can be scanned for any holder.

use std::cell::Cell;
use std::ops::Range;

use hashbrown::HashMap;

use super::ModelIndex;
use crate::bits;
use crate::ledger::Ledger;
use crate::lower_tier::{Audience, Backend};
use crate::tree::{Hold, Owner};
use crate::types::event::Tier;
use crate::types::hash::ContentHash;

/// The part of the path that lies in one run.
pub struct Segment<'a> {
    pub number: usize,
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

/// What the pools of one audience hold, by segment: on CPU, and on disk. Later segments hold nothing.
pub type PoolMasks = Vec<[u64; 2]>;

pub struct Path<'a> {
    segments: Vec<Segment<'a>>,
    pools: Vec<PoolMasks>,
    audiences: HashMap<Audience, usize>,
}

impl<'a> Path<'a> {
    pub fn new(index: &'a ModelIndex, contents: &'a [ContentHash]) -> Self {
        let mut path = Self { segments: Vec::new(), pools: Vec::new(), audiences: HashMap::new() };
        // By backend, which of `pools` it adds to; looked up once.
        let mut rows: Vec<Option<Option<usize>>> = Vec::new();
        for (number, part) in index.ledger.tree().descend(contents).enumerate() {
            let holds = index.ledger.tree().holds(part.run);
            path.segments.push(Segment {
                number,
                start: path.len(),
                len: part.len,
                holds,
                passed: Cell::new(0),
            });
            for hold in holds.iter().rev().take_while(|hold| hold.holder.owner().is_pool()) {
                let (pool, Some(tier)) = (hold.holder.owner(), index.ledger.plane(hold.holder).shown) else {
                    continue;
                };
                if rows.len() <= pool.index() {
                    rows.resize(pool.index() + 1, None);
                }
                let audience = || index.pools.get(pool).and_then(Backend::audience);
                if let Some(row) =
                    *rows[pool.index()].get_or_insert_with(|| Some(path.row_for(audience()?, contents.len())))
                {
                    let masks = &mut path.pools[row];
                    while masks.len() <= number {
                        masks.push([0; 2]);
                    }
                    masks[number][usize::from(tier == Tier::Disk)] |= hold.mask;
                }
            }
        }
        path
    }

    fn row_for(&mut self, audience: Audience, blocks: usize) -> usize {
        *self.audiences.entry(audience).or_insert_with(|| {
            self.pools.push(Vec::with_capacity((blocks / 64).min(32) + 4));
            self.pools.len() - 1
        })
    }

    pub fn pool(&self, audience: Audience) -> Option<&PoolMasks> {
        self.audiences.get(&audience).map(|&row| &self.pools[row])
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
