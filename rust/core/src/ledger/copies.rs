//! The copies of a block beyond its first, which are rare.

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::bits;
use crate::tree::{LaneId, Slot, Span};

/// By lane, so that a stretch of removals costs one probe.
#[derive(Default)]
pub struct Copies(HashMap<LaneId, SmallVec<(u8, u32), 2>>);

impl Copies {
    pub fn add(&mut self, span: Span, more: u32) {
        for offset in bits::each(span.mask).filter(|_| more > 0).map(|offset| offset as u8) {
            let counts = self.0.entry(span.lane).or_default();
            match counts.iter_mut().find(|(at, _)| *at == offset) {
                Some((_, count)) => *count = count.saturating_add(more),
                None => counts.push((offset, more)),
            }
        }
    }

    /// Takes one spare copy of each block that has one, and returns those blocks.
    pub fn spend(&mut self, span: Span) -> u64 {
        self.take(span, 1)
    }

    pub fn forget(&mut self, span: Span) {
        self.take(span, u32::MAX);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, u32)> {
        self.0
            .iter()
            .flat_map(|(&lane, counts)| counts.iter().map(move |&(at, n)| (Slot::new(lane, at.into()), n)))
    }

    fn take(&mut self, span: Span, most: u32) -> u64 {
        let Some(counts) = self.0.get_mut(&span.lane) else { return 0 };
        let mut found = 0;
        counts.retain_mut(|(offset, count)| {
            if bits::has(span.mask, (*offset).into()) {
                found |= 1 << *offset;
                *count = count.saturating_sub(most);
            }
            *count > 0
        });
        if counts.is_empty() {
            self.0.remove(&span.lane);
        }
        found
    }
}
