//! The one rule of matching: what must be held for an engine to resume a prompt at a position.
//!
//! An engine makes a few *lookups* for a prompt: one on its device, and one through each connector. They
//! differ only in the fields of [`Lookup`]. Each finds the farthest position at which every cache group has
//! what it needs:
//!
//! | Group | Needs |
//! |---|---|
//! | Full attention | Every block before the position |
//! | A sliding window | The blocks under the window |
//! | Mamba | The one state that ends there |
//!
//! An older drafter also needs the block after the position, in every group but Mamba's.

use super::groups::Group;
use super::path::Segment;
use super::view::{Sources, WorkerView};
use crate::bits;
use crate::types::event::{Attention, Tier};

/// Positions count the index's blocks.
#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    pub sources: Sources,
    /// The blocks before this are at hand already. It is a multiple of `chunk`.
    pub start: usize,
    /// The lookup sees nothing beyond this.
    pub horizon: usize,
    /// So many of a group's blocks are held together, and known by the last.
    pub chunk: usize,
    /// A window reaches back this many tokens less than its length. Connectors differ in that.
    pub window_slack: usize,
}

impl Lookup {
    pub fn new(sources: Sources, start: usize, horizon: usize) -> Self {
        Self { sources, start, horizon, chunk: 1, window_slack: 1 }
    }

    /// The last chunk boundary at or before a position.
    #[inline]
    pub fn aligned(&self, position: usize) -> usize {
        if self.chunk == 1 { position } else { position - position % self.chunk }
    }
}

impl WorkerView<'_> {
    /// The farthest position at which the lookup lets the engine resume; `start` if there is none.
    pub fn resume(&self, lookup: &Lookup) -> usize {
        self.resume_within(lookup, self.walk(lookup, |_, _, _| {}))
    }

    /// The same, given how far full attention reaches.
    #[inline]
    pub fn resume_within(&self, lookup: &Lookup, reach: usize) -> usize {
        self.boundary(lookup, if self.gives_back { reach.saturating_sub(lookup.chunk) } else { reach })
    }

    /// Follows full attention through the lookup's tiers in turn, reports each stretch, and returns the end.
    #[inline]
    pub fn walk(&self, lookup: &Lookup, mut stretch: impl FnMut(Tier, usize, usize)) -> usize {
        if lookup.sources == Sources::Device {
            return self.extent(lookup, lookup.start, Tier::Npu);
        }
        let mut at = lookup.start;
        for (turn, tier) in [Tier::Cpu, Tier::Disk].into_iter().cycle().enumerate() {
            let end = self.extent(lookup, at, tier);
            if end > at {
                stretch(tier, at, end);
                at = end;
            } else if turn > 0 {
                break;
            }
        }
        at
    }

    /// How far full attention goes on from `from` on one tier.
    #[inline]
    pub fn extent(&self, lookup: &Lookup, from: usize, tier: Tier) -> usize {
        let held = |segment: &Segment, group| self.held_on(segment, tier, lookup.sources, group);
        // Only the last block of each chunk is asked for.
        let inside_chunks = |segment: &Segment| !bits::strided(segment.start, lookup.chunk);
        let mut end = None;
        for group in self.groups().main() {
            let own = self.path.extent(from, |segment| held(segment, group) | inside_chunks(segment));
            end = Some(own.min(end.unwrap_or(own)));
        }
        let end = end.unwrap_or_else(|| match tier {
            // Without full attention, the groups' own needs decide.
            Tier::Npu => self.path.len(),
            _ => self.path.extent(from, |segment| {
                self.groups().followed().fold(0, |mask, (group, _)| mask | held(segment, group))
            }),
        });
        lookup.aligned(end.min(lookup.horizon)).max(from)
    }

    /// The largest position up to `end` that every group can serve, given that full attention can.
    #[inline]
    pub fn boundary(&self, lookup: &Lookup, mut end: usize) -> usize {
        while self.sole.is_none() && end > lookup.start {
            let groups = self.groups().followed();
            let lowered = groups.fold(end, |end, (group, stride)| self.served(lookup, end, group, stride));
            if lowered == end {
                break;
            }
            end = lowered;
        }
        end.max(lookup.start)
    }

    /// `end` if the group can serve it, else a lower position with none that it can serve in between.
    fn served(&self, lookup: &Lookup, end: usize, group: &Group, stride: usize) -> usize {
        let groups = self.groups();
        let is_finer = groups.is_finer(group);
        let step = match group.attention {
            Attention::Full if stride == 1 => return end,
            // A finer group's chunks are not the index's, and which of its hashes end one is not announced.
            _ if is_finer && lookup.chunk > 1 => return lookup.start,
            // Where hits may end inside a block, a state counts wherever it is held.
            Attention::State if groups.tail_size().is_some() => lookup.chunk,
            _ => stride * lookup.chunk,
        };
        let (tokens, steps_before) = match group.attention {
            Attention::Full => (0, usize::MAX),
            Attention::Window(length) => {
                let tokens = (length as usize).saturating_sub(lookup.window_slack);
                (tokens, tokens.div_ceil(step * self.block_size()))
            }
            Attention::State => (0, 1),
            Attention::Unused => (0, 0),
        };
        if steps_before == 0 {
            return end - end % step;
        }
        let after =
            if self.gives_back && group.attention != Attention::State && !is_finer { step } else { 0 };
        let ends = |segment: &Segment| bits::strided(segment.start, step);
        let held = |segment: &Segment| self.held(segment, lookup.sources, group);
        let searched = lookup.start..(end + after).min(lookup.horizon).min(self.path.len());
        let Some(last) = self.path.last(searched, |segment| held(segment) & ends(segment)) else {
            return lookup.start;
        };
        let first = (last + 1).saturating_sub(steps_before.saturating_mul(step).saturating_add(after));
        match self.path.last(first.max(lookup.start)..last + 1, |segment| !held(segment) & ends(segment)) {
            Some(hole) => (hole + 1).saturating_sub(step + after),
            None if is_finer && !self.has_fine_blocks(lookup, last + 1, group, tokens) => last,
            None => (last + 1).saturating_sub(after),
        }
    }
}
