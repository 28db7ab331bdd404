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
pub struct Leg<'a> {
    pub number: usize,
    /// The position of its first block.
    pub start: usize,
    len: usize,
    holds: &'a [Hold],
    /// Workers are answered in order, so the holds of earlier ones are passed for good.
    passed: Cell<usize>,
}

impl<'a> Leg<'a> {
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

/// What the pools of one audience hold, by leg: on CPU, and on disk. Later legs hold nothing.
pub type PoolMasks = Vec<[u64; 2]>;

pub struct Trail<'a> {
    legs: Vec<Leg<'a>>,
    pools: Vec<PoolMasks>,
    audiences: HashMap<Audience, usize>,
}

impl<'a> Trail<'a> {
    pub fn new(index: &'a ModelIndex, path: &'a [ContentHash]) -> Self {
        let mut trail = Self { legs: Vec::new(), pools: Vec::new(), audiences: HashMap::new() };
        // By backend, which of `pools` it adds to; looked up once.
        let mut rows: Vec<Option<Option<usize>>> = Vec::new();
        for (number, segment) in index.ledger.tree.descend(path).enumerate() {
            let holds = index.ledger.tree.holds(segment.run);
            trail.legs.push(Leg {
                number,
                start: trail.len(),
                len: segment.len,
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
                    *rows[pool.index()].get_or_insert_with(|| Some(trail.row_for(audience()?, path.len())))
                {
                    let masks = &mut trail.pools[row];
                    while masks.len() <= number {
                        masks.push([0; 2]);
                    }
                    masks[number][usize::from(tier == Tier::Disk)] |= hold.mask;
                }
            }
        }
        trail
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
        self.legs.last().map_or(0, |leg| leg.start + leg.len)
    }

    /// By owner, how far each worker's device holds the path, in whatever group. One pass over the holds
    /// answers all workers, and stops with the last of them.
    pub fn device_ends(&self, ledger: &Ledger, workers: usize) -> Vec<u32> {
        let mut ends = vec![0; workers];
        for leg in &self.legs {
            let (start, beyond) = (leg.start as u32, !bits::below(leg.len));
            let (mut goes_on, mut previous, mut missing) = (false, usize::MAX, 0);
            for hold in leg.holds {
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

    fn leg_at(&self, position: usize) -> usize {
        if position == 0 {
            0
        } else if position >= self.len() {
            self.legs.len()
        } else {
            self.legs.partition_point(|leg| leg.start + leg.len <= position)
        }
    }

    /// How far the blocks in `held` go on from `from` without a hole.
    #[inline]
    pub fn extent(&self, from: usize, held: impl Fn(&Leg) -> u64) -> usize {
        let mut end = from;
        for leg in &self.legs[self.leg_at(from)..] {
            let offset = end - leg.start;
            end += ((held(leg) >> offset).trailing_ones() as usize).min(leg.len - offset);
            if end < leg.start + leg.len {
                break;
            }
        }
        end
    }

    /// The last position of `within` that is in `chosen`.
    pub fn last(&self, within: Range<usize>, chosen: impl Fn(&Leg) -> u64) -> Option<usize> {
        let legs = self.legs.get(..=self.leg_at(within.end.checked_sub(1)?))?;
        legs.iter().rev().take_while(|leg| leg.start + leg.len > within.start).find_map(|leg| {
            let inside = bits::below((within.end - leg.start).min(leg.len))
                & !bits::below(within.start.saturating_sub(leg.start));
            let mask = chosen(leg) & inside;
            (mask != 0).then(|| leg.start + bits::end(mask) - 1)
        })
    }
}
