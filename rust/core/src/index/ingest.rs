//! Batches of events, and what happens to the streams that carry them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLockWriteGuard;
use serde::{Deserialize, Serialize};

use super::{Directory, Index, Member, MemberId, MemberRole, Model};
use crate::config::{SLICE_BLOCKS, Time};
use crate::model::{Source, Tally};
use crate::tree::Stage;
use crate::types::event::{Batch, EngineEvent, Event, PoolAction, PoolEvent, Skip, StreamId, Tier};
use crate::wire::PostedBatch;

/// What happened to a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    /// Batches are missing for good.
    Gap,
    BeganAtOne,
    Restarted,
    /// The connection dropped.
    Away,
    /// The publisher proved to be the same.
    Back,
}

/// Something worth a line in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    BlockSizeAdopted,
    BecameWorker,
    #[serde(untagged)]
    Skipped(Skip),
}

/// What applying some of an engine's events came to.
#[derive(Default)]
struct Outcome {
    applied: usize,
    resized: bool,
    /// Whether the stream is complete, if that changed.
    complete: Option<bool>,
}

impl Index {
    /// Applies payloads in order. One that cannot be decoded counts as a gap.
    pub fn ingest<'a>(
        &self,
        payloads: impl IntoIterator<Item = (StreamId, &'a [u8])>,
        now: Time,
    ) -> Vec<(StreamId, Notice)> {
        let mut decoder = self.decoder.lock();
        let batches: Vec<_> =
            payloads.into_iter().map(|(stream, payload)| (stream, decoder.decode(payload))).collect();
        let notices = self.apply(&batches, now);
        decoder.recycle(batches.into_iter().map(|(_, batch)| batch));
        notices
    }

    pub fn apply(&self, batches: &[(StreamId, Batch)], now: Time) -> Vec<(StreamId, Notice)> {
        let directory = &mut *self.directory.lock();
        let mut notices = Vec::new();
        for (at, (stream, batch)) in batches.iter().enumerate() {
            if batch.skipped.contains(&Skip::UndecodableBatch) {
                self.mark_in(directory, *stream, Mark::Gap, now);
            }
            let found = self.apply_batch(directory, *stream, batch, &batches[at + 1..], now);
            notices.extend(found.into_iter().map(|notice| (*stream, notice)));
        }
        notices.sort_unstable();
        notices.dedup();
        notices
    }

    fn apply_batch(
        &self,
        directory: &mut Directory,
        id: StreamId,
        batch: &Batch,
        later: &[(StreamId, Batch)],
        now: Time,
    ) -> Vec<Notice> {
        let Some(member_id) = directory.streams.get(&id).map(|stream| stream.member) else {
            return Vec::new();
        };
        let (mut notices, mut tally) = (Vec::new(), Tally::default());
        let is_engine = |event: &Event| matches!(event, Event::Engine(_));
        if directory.members[&member_id].spec.role == MemberRole::CentralPool
            && batch.events.iter().any(is_engine)
            && self.promote(directory, member_id).is_ok()
        {
            notices.push(Notice::BecameWorker);
        }
        batch.skipped.iter().for_each(|&reason| tally.skip(reason, 1));
        for events in batch.events.chunk_by(|left, right| is_engine(left) == is_engine(right)) {
            let (member, stream) = (&directory.members[&member_id], &directory.streams[&id]);
            if !is_engine(&events[0]) {
                self.apply_pool_events(directory, id, (events, batch), &mut tally, now);
                continue;
            }
            let Some(owner) = member.worker else {
                tally.skip(Skip::EngineEventOnPool, events.len());
                continue;
            };
            let source = Source {
                owner,
                stream: id,
                tier: stream.tier,
                complete: stream.is_complete_for_engine(),
                just_cleared: false,
                now,
            };
            let outcome =
                apply_engine_events(directory, member.model(), source, (events, batch), later, &mut tally);
            notices.extend(outcome.resized.then_some(Notice::BlockSizeAdopted));
            if let Some(complete) = outcome.complete {
                let stream = directory.streams.get_mut(&id).expect("it was just there");
                (stream.has_gap, stream.began_at_one) = ((!complete).into(), false);
            }
        }
        notices.extend(tally.skipped.keys().copied().map(Notice::Skipped));
        let counts = &mut directory.streams.get_mut(&id).expect("it was just there").counts;
        counts.batches += 1;
        counts.engine_events += batch.engine_events;
        counts.pool_events += batch.pool_events;
        counts.tally.add(&tally);
        notices
    }

    /// Returns how many events applied. `members` has the worker of each rank.
    pub fn apply_posted(&self, posted: &PostedBatch, members: &BTreeMap<u32, MemberId>, now: Time) -> usize {
        let directory = self.directory.lock();
        let apply = |(rank, batch): (&u32, &Batch)| {
            let member = directory.members.get(members.get(rank)?)?;
            let source = Source {
                owner: member.worker?,
                stream: StreamId::HTTP,
                tier: Tier::Npu,
                complete: true,
                just_cleared: false,
                now,
            };
            let (model, events) = (member.model(), (&batch.events[..], batch));
            Some(apply_engine_events(&directory, model, source, events, &[], &mut Tally::default()).applied)
        };
        posted.by_rank.iter().filter_map(apply).sum()
    }

    fn apply_pool_events(
        &self,
        directory: &Directory,
        id: StreamId,
        (events, batch): (&[Event], &Batch),
        tally: &mut Tally,
        now: Time,
    ) {
        let stream = &directory.streams[&id];
        let member = &directory.members[&stream.member];
        for event in events {
            let Event::Pool(event) = event else { continue };
            let hashes = &batch.hashes[event.hashes.clone()];
            let models = self.models_for(event, member);
            let (mut found, mut fault) = (0, None);
            for model in &models {
                let applied = directory.change(model, |index| {
                    let found = index.apply_pool((id, member.reach(stream)), event, hashes, tally, now);
                    index.keep_within_cap();
                    found
                });
                if applied.is_err() {
                    stream.has_gap.set(true);
                }
                match applied.flatten() {
                    Ok(count) => found += count,
                    Err(reason) => fault = Some(reason),
                }
            }
            match event.action {
                _ if let Some(reason) = fault => tally.skip(reason, event.merged),
                PoolAction::Stored if models.is_empty() => tally.skip(Skip::UnknownModel, event.merged),
                PoolAction::Removed => tally.skip(Skip::UnknownBlock, hashes.len().saturating_sub(found)),
                _ => {}
            }
        }
    }

    /// Engine hashes do not include the model, so a store is never guessed further than this. A removal
    /// that names none goes to all, since the guess may have been another when the block was stored.
    fn models_for(&self, event: &PoolEvent, pool: &Member) -> Vec<Arc<Model>> {
        let all = self.models.read();
        if event.action == PoolAction::Cleared {
            return all.values().flat_map(BTreeMap::values).cloned().collect();
        }
        let Some(models) =
            all.get(if event.tenant.is_empty() { pool.spec.tenant.as_str() } else { &*event.tenant })
        else {
            return Vec::new();
        };
        let has_worker = |model: &&Arc<Model>| model.workers.load(Relaxed) > 0;
        let named = models.get(&*event.model).filter(has_worker);
        if event.action == PoolAction::Removed && named.is_none() {
            return models.values().cloned().collect();
        }
        let mut served = models.values().filter(has_worker);
        let only = || served.next().filter(|_| served.next().is_none());
        named
            .or_else(|| models.get(&pool.spec.model).filter(has_worker))
            .or_else(only)
            .into_iter()
            .cloned()
            .collect()
    }

    pub fn mark(&self, id: StreamId, mark: Mark, now: Time) {
        self.mark_in(&mut self.directory.lock(), id, mark, now);
    }

    fn mark_in(&self, directory: &mut Directory, id: StreamId, mark: Mark, now: Time) {
        let Some(stream) = directory.streams.get_mut(&id) else { return };
        match mark {
            Mark::Gap => stream.has_gap.set(true),
            Mark::BeganAtOne => stream.began_at_one = true,
            Mark::Away | Mark::Back => stream.away = mark == Mark::Away,
            Mark::Restarted => {
                (stream.has_gap, stream.began_at_one, stream.away) = (false.into(), false, false);
                self.in_every_model(directory, |index| index.unconfirm_pools(id, now));
            }
        }
        let stream = &directory.streams[&id];
        let member = &directory.members[&stream.member];
        let Some(owner) = member.worker else { return };
        _ = directory.change(member.model(), |index| match mark {
            Mark::Gap => index.unconfirm(owner, id, now),
            Mark::BeganAtOne => {}
            Mark::Away | Mark::Back => index.set_away(owner, id, stream.away),
            Mark::Restarted => index.forget(owner, id, stream.tier == Tier::Npu, now),
        });
    }
}

fn apply_engine_events(
    directory: &Directory,
    model: &Model,
    mut source: Source,
    (events, batch): (&[Event], &Batch),
    later: &[(StreamId, Batch)],
    tally: &mut Tally,
) -> Outcome {
    let outcome = directory.change(model, |index| {
        // Later batches are most likely for the same model.
        later.iter().zip(Stage::PIPELINE).for_each(|((_, batch), stage)| index.prefetch(batch, stage));
        let size = index.shape(source.owner).block_size;
        let mut outcome = Outcome::default();
        if index.learn(&source, batch) {
            (source.complete, outcome.complete) = (false, Some(false));
        }
        outcome.resized = index.shape(source.owner).block_size != size;
        let mut blocks = 0;
        for (at, event) in events.iter().enumerate() {
            let Event::Engine(event) = event else { continue };
            if blocks >= SLICE_BLOCKS {
                RwLockWriteGuard::bump(index);
                blocks = 0;
            }
            index
                .apply(&source, (event, &events[at + 1..]), batch, tally)
                .map_or_else(|reason| tally.skip(reason, 1), |()| outcome.applied += 1);
            match event {
                EngineEvent::Store(store) => blocks += store.hashes.len(),
                EngineEvent::Remove(remove) => blocks += remove.hashes.len(),
                EngineEvent::Clear(medium) if source.tier_of(*medium) == source.tier => {
                    (source.complete, source.just_cleared, outcome.complete) = (true, true, Some(true));
                }
                EngineEvent::Clear(_) => {}
            }
        }
        index.place_fine_blocks(&source, batch);
        index.keep_within_cap();
        outcome
    });
    outcome.unwrap_or_else(|reason| {
        tally.skip(reason, events.len());
        Outcome::default()
    })
}
