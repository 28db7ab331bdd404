//! Two habits of an engine that no field announces, and that its device stores give away.
//!
//! An *older drafter* (vLLM's EAGLE and MTP before they hashed lookahead tokens) gives back the last block of
//! every hit. It then computes that block again, and announces it again.
//!
//! A *full report* (`kv_cache_report_mode: full`) announces a request's hit again, from the root. Such a
//! *repeat* makes no copy, so no removal will follow it. It also lists window and Mamba blocks that the engine
//! does not have.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::path::Path;
use super::resume::Lookup;
use super::view::{Sources, WorkerView};
use super::{ModelIndex, Source};
use crate::ledger::{Location, PlaneKind};
use crate::tree::Slot;
use crate::types::event::{Attention, Batch, Event, Store, StreamId, Tier};
use crate::types::hash::EngineHash;

/// The evidence at which an engine counts as an older drafter. One store that only a drafter explains is enough.
const CONVINCED: i8 = 4;
/// Evidence is kept within these bounds, so that it can be outweighed after a few requests.
const LEAST_EVIDENCE: i8 = -12;
const MOST_EVIDENCE: i8 = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[expect(clippy::struct_excessive_bools, reason = "they are learned independently")]
pub struct Habits {
    /// That the engine is an older drafter.
    evidence: i8,
    /// The stream has shown a repeat.
    pub full_reports: bool,
    /// It has shown one of three blocks or more, which no drafter explains.
    has_long_repeat: bool,
    /// Batches have been missed since the device was last empty.
    pub is_incomplete: bool,
    /// Its events are arrays, so the engine is vLLM 0.23 or older.
    pub sends_arrays: bool,
    /// Where the latest stores ended. A store that goes on from there may be a long prompt's next step.
    #[serde(skip)]
    latest_ends: [EngineHash; 4],
    /// How many of the next stores are the other groups' parts of a repeat.
    #[serde(skip)]
    repeat_parts: usize,
}

impl Habits {
    /// Whether the device may have blocks that we do not count.
    pub fn may_hold_more(&self) -> bool {
        self.is_incomplete || self.full_reports
    }

    pub fn gives_back(&self) -> bool {
        self.evidence >= CONVINCED
    }
}

impl ModelIndex {
    /// Weighs what a batch's stores say about a drafter. The engine made its lookups before any of the batch,
    /// so this must run before the batch is applied.
    pub(super) fn watch_for_drafter(&mut self, source: &Source, batch: &Batch) {
        let worker = &mut self.workers[source.owner];
        worker.habits.repeat_parts = 0;
        worker.habits.is_incomplete |= !source.complete;
        if source.stream == StreamId::HTTP || worker.groups.shape.overlap() > 0 {
            return;
        }
        for store in batch.stores().filter(|store| store.contents.len() > 1) {
            let groups = &self.workers[source.owner].groups;
            let Some(main) = groups.main().next().map(|group| group.index) else { return };
            if source.tier_of(store.medium) != Tier::Npu
                || store.group.is_some_and(|group| group != main)
                || store.block_size != groups.shape.block_size
            {
                continue;
            }
            let hashes = &batch.hashes[store.hashes.clone()];
            let is_stated = self.workers[source.owner].options.older_drafter.is_some();
            let weight = if is_stated { 0 } else { self.weigh(source, main, store.parent, hashes) };
            let habits = &mut self.workers[source.owner].habits;
            let before = habits.gives_back();
            habits.evidence = habits.evidence.saturating_add(weight).clamp(LEAST_EVIDENCE, MOST_EVIDENCE);
            habits.latest_ends.rotate_right(1);
            habits.latest_ends[0] = hashes[hashes.len() - 1];
            if habits.gives_back() != before || habits.sends_arrays != store.as_array {
                // A drafter's prompt of exactly two blocks may have passed for a repeat.
                habits.full_reports &= habits.has_long_repeat || before || !habits.gives_back();
                habits.sends_arrays = store.as_array;
                self.worker_order.take();
            }
        }
    }

    /// How much a full-attention store of several blocks speaks for a drafter, or against one.
    fn weigh(&self, source: &Source, group: u8, parent: Option<EngineHash>, hashes: &[EngineHash]) -> i8 {
        let on_device = |&hash: &EngineHash| self.on_device(source, group, hash);
        let Some((last, slot)) = hashes.iter().map_while(on_device).enumerate().last() else {
            let habits = &self.workers[source.owner].habits;
            // The hit ended at the parent, and the device lacks the next block: nothing was given back.
            let is_plain_hit = habits.evidence > LEAST_EVIDENCE
                && parent.is_some_and(|parent| {
                    !habits.latest_ends.contains(&parent) && on_device(&parent).is_some()
                })
                && (source.complete || self.ledger.known_to(source.owner, hashes[0]).is_none());
            // After lost batches, the block may only be new to us.
            return -i8::from(is_plain_hit) * if source.complete { 2 } else { 1 };
        };
        if last + 1 == hashes.len() {
            // The prompt may end here, and then any engine computes its last block again.
            return 0;
        }
        let has_repeats = self.workers[source.owner].habits.full_reports;
        if has_repeats && parent.is_none() {
            return 0;
        }
        let (depth, [plain, drafter]) = self.device_hits(source, slot);
        let start = depth - (last + 1).min(depth);
        if drafter == start && plain > start {
            CONVINCED
        } else if last > 0 || parent.is_none() || has_repeats {
            0
        } else if self.workers[source.owner].groups.has_state() && !self.has_lower_tier {
            // A hybrid that lacks a state also computes blocks again, but seldom exactly one.
            CONVINCED
        } else {
            // That is more often chance where a window lacks a block, or where a connector loads the state.
            1
        }
    }

    /// The slot of a block that a group is known to have on the device.
    fn on_device(&self, source: &Source, group: u8, hash: EngineHash) -> Option<Slot> {
        let slot = self.ledger.known_to(source.owner, hash)?.slot;
        let kind = PlaneKind::Cache(Location::new(source.stream, Tier::Npu, Some(group)));
        (!self.ledger.owner_holds(source.owner, slot.span(), |&held| held == kind).is_empty()).then_some(slot)
    }

    /// The depth of a block, and the hits of a prompt that goes on after it with new tokens: on a plain engine,
    /// and on an older drafter.
    fn device_hits(&self, source: &Source, end: Slot) -> (usize, [usize; 2]) {
        let path = Path::ending_at(self.ledger.tree(), self.ledger.tree().position(end));
        let mut view = WorkerView::new(self, &path, source.owner, &self.workers[source.owner]);
        let hits = [false, true].map(|gives_back| {
            view.gives_back = gives_back;
            view.resume(&Lookup::new(Sources::Device, 0, path.len()))
        });
        (path.len(), hits)
    }

    /// If a device store from the root may be a repeat: those of its blocks that the engine has either way.
    pub(super) fn repeated_blocks(
        &mut self,
        source: &Source,
        (store, following): (&Store, &[Event]),
        batch: &Batch,
    ) -> Option<Range<usize>> {
        let habits = &mut self.workers[source.owner].habits;
        if habits.repeat_parts > 0 {
            habits.repeat_parts -= 1;
        } else if source.stream == StreamId::HTTP || !self.begins_repeat(source, (store, following), batch) {
            return None;
        }
        let (groups, count) = (&self.workers[source.owner].groups, store.hashes.len());
        // A hit that ends in a tail is repeated up to the end of that block, which nobody has yet.
        let end = count.saturating_sub(groups.tail_size().is_some().into());
        Some(match groups.find(store.group.unwrap_or_else(|| groups.lead()))?.attention {
            Attention::Full => 0..end,
            Attention::Window(tokens) => {
                let blocks = tokens.saturating_sub(1).div_ceil(store.block_size.max(1));
                count.saturating_sub(blocks as usize)..count
            }
            Attention::State | Attention::Unused => count.saturating_sub(1).min(end)..end,
        })
    }

    /// A repeat is one store for each group, in order, and each lists every block from the root.
    fn begins_repeat(
        &mut self,
        source: &Source,
        (store, following): (&Store, &[Event]),
        batch: &Batch,
    ) -> bool {
        let worker = &self.workers[source.owner];
        let others = worker.groups.followed().count().saturating_sub(1);
        let parts = || std::iter::once(Some(store)).chain(following.iter().take(others).map(Event::store));
        let lists_all = |part: Option<&Store>| {
            part.is_some_and(|part| {
                part.parent.is_none() && !part.contents.is_empty() && source.tier_of(part.medium) == Tier::Npu
            })
        };
        if store.as_array || following.len() < others || !parts().all(lists_all) {
            return false;
        }
        let is_main = |part: &&Store| {
            part.block_size == worker.groups.shape.block_size && worker.groups.is_main(part.group)
        };
        let in_order = parts().flatten().map(|part| part.group).is_sorted_by(|left, right| left < right);
        let Some(main) = parts().flatten().find(is_main).filter(|_| in_order) else { return false };
        let (hashes, group) =
            (&batch.hashes[main.hashes.clone()], main.group.unwrap_or_else(|| worker.groups.lead()));
        if !worker.habits.full_reports {
            // Any engine computes a prompt of one block again, and a drafter one of two.
            if hashes.len() < 2 + usize::from(worker.gives_back()) {
                return false;
            }
            let is_whole_hit = || {
                let end = self.on_device(source, group, hashes[hashes.len() - 1]);
                end.is_some_and(|end| self.device_hits(source, end).1[0] == hashes.len())
            };
            // Where there are tails, a true store lists no more than one Mamba state.
            if self.on_device(source, group, hashes[0]).is_some()
                && (worker.groups.tail_size().is_some() || is_whole_hit())
            {
                // Earlier repeats of a single block have passed for copies.
                self.ledger.forget_first_block_copies(source.owner);
                self.workers[source.owner].habits.full_reports = true;
            } else if source.complete || worker.gives_back() {
                // Only after lost batches can a hit be of blocks that we do not know the engine to have.
                return false;
            }
        }
        let habits = &mut self.workers[source.owner].habits;
        habits.has_long_repeat |= habits.full_reports && hashes.len() > 2;
        habits.repeat_parts = others;
        true
    }
}
