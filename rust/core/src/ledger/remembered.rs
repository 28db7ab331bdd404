//! Engine hashes that stay known for a while although no cache holds them.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Account, Ledger, PlaneKind};
use crate::bits;
use crate::config::Time;
use crate::tree::{LaneId, Owner, Span, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remembered {
    /// An offload may be announced, without tokens, after the device copy has gone.
    Evicted,
    /// Written to a pool, whose own event is still to come.
    Announced,
}

impl Remembered {
    pub const ALL: [Self; 2] = [Self::Evicted, Self::Announced];
}

struct Note {
    at: Time,
    lane: LaneId,
    blocks: u32,
}

/// Notes in order of age. A lane's hold is stamped with the number of its newest note, and goes with it.
#[derive(Default)]
pub struct Memory {
    notes: VecDeque<Note>,
    first_number: u64,
    blocks: usize,
}

impl Memory {
    fn note(&mut self, span: Span, at: Time) -> u64 {
        let blocks = span.mask.count_ones();
        self.blocks += blocks as usize;
        match self.notes.back_mut() {
            Some(last) if last.lane == span.lane && last.blocks + blocks <= u64::BITS => {
                (last.at, last.blocks) = (at, last.blocks + blocks);
            }
            _ => self.notes.push_back(Note { at, lane: span.lane, blocks }),
        }
        self.first_number + self.notes.len() as u64 - 1
    }

    pub(super) fn time_of(&self, number: u64) -> Time {
        self.notes[(number - self.first_number) as usize].at
    }

    pub fn oldest(&self) -> Option<Time> {
        self.notes.front().map(|note| note.at)
    }

    /// A block that was noted twice counts twice.
    pub fn blocks(&self) -> usize {
        self.blocks
    }
}

impl Account {
    pub fn memory(&self, why: Remembered) -> &Memory {
        &self.memories[why as usize]
    }
}

impl Ledger {
    pub fn remember(&mut self, owner: Owner, why: Remembered, span: Span, now: Time) {
        let holder = self.holder(owner, PlaneKind::Remembered(why));
        let number = self.account_mut(owner).memories[why as usize].note(span, now);
        let added = span.mask & !self.tree.hold_together(holder, span, number);
        self.plane_mut(holder).blocks += bits::count(added);
    }

    pub fn forget_oldest(&mut self, owner: Owner, why: Remembered) {
        let memory = &mut self.account_mut(owner).memories[why as usize];
        let Some(note) = memory.notes.pop_front() else { return };
        let number = memory.first_number;
        memory.first_number += 1;
        memory.blocks -= note.blocks as usize;
        if memory.notes.len() < memory.notes.capacity() / 4 {
            memory.notes.shrink_to_fit();
        }
        for (next, stage) in self.account(owner).memory(why).notes.iter().zip(Stage::PIPELINE) {
            self.tree.prefetch_lane(next.lane, stage);
        }
        let lane = Span { lane: note.lane, mask: u64::MAX };
        for hold in self.owner_holds(owner, lane, |&kind| kind == PlaneKind::Remembered(why)) {
            if hold.stamp == number {
                self.remove(hold.holder, hold.span());
            }
        }
    }

    /// Forgets evictions, but not the last `kept`.
    pub fn keep_last_evictions(&mut self, owner: Owner, kept: usize) {
        loop {
            let memory = self.account(owner).memory(Remembered::Evicted);
            if memory.notes.front().is_none_or(|oldest| memory.blocks - (oldest.blocks as usize) < kept) {
                return;
            }
            self.forget_oldest(owner, Remembered::Evicted);
        }
    }
}
