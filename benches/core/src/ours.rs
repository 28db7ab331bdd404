//! kvconductor's core, with the maintenance that a server runs once a second done once a round.

use std::time::Duration;

use kvconductor_core::{
    Batch, Config, ContentHash, DEFAULT_TENANT, EngineHash, Index, MemberRole, MemberSpec, Prompt, Query,
    Remove, Store, StreamId, Tier, Time,
};

use crate::clock::ThreadClock;
use crate::replay::Contender;
use crate::workload::{Step, content, digest};

const MODEL: &str = "model";

pub struct Ours {
    index: Index,
    streams: Vec<StreamId>,
    block_size: u32,
}

impl Contender for Ours {
    type Content = ContentHash;
    type Event = (StreamId, Batch);
    type Writer = Time;

    fn new(workers: usize, block_size: u32) -> Self {
        let index = Index::new(Config::default());
        let add_worker = |rank| {
            let (instance, model, tenant) = ("fleet".into(), MODEL.into(), DEFAULT_TENANT.into());
            let spec = MemberSpec { instance, rank, model, tenant, block_size, role: MemberRole::Worker };
            index.add_stream(
                index.add_member(spec).expect("a valid worker"),
                "tcp://127.0.0.1:5557",
                Tier::Npu,
            )
        };
        let streams = (0..workers as u32).map(add_worker).collect();
        Self { index, streams, block_size }
    }

    fn writer(&self) -> Time {
        0
    }

    fn content(hash: u64) -> ContentHash {
        ContentHash(hash)
    }

    fn prepare(&self, step: &Step, events: &mut Vec<Self::Event>) {
        let names = |blocks: &[u64]| blocks.iter().copied().map(EngineHash).collect::<Vec<_>>();
        let mut batch = Batch::default();
        if !step.removed.is_empty() {
            batch.push_remove(&names(&step.removed), &Remove::default());
        }
        let contents: Vec<_> = step.stored.iter().map(|&block| ContentHash(content(block))).collect();
        let store =
            Store { parent: step.parent.map(EngineHash), block_size: self.block_size, ..Store::default() };
        batch.push_store(&names(&step.stored), &contents, &store);
        events.push((self.streams[step.worker], batch));
    }

    fn apply(&self, now: &mut Time, events: Vec<Self::Event>) -> Duration {
        *now += 1000;
        ThreadClock::CURRENT.time(|| {
            self.index.apply(&events, *now);
            self.index.maintain(*now, || {});
        })
    }

    fn look_up(&self, prompt: &[ContentHash]) -> u64 {
        let matches = self.index.query(&Query::new(MODEL, Prompt::Hashes(prompt))).expect("a known model");
        matches.iter().map(|((_, rank), found)| digest(rank.into(), found.npu_end)).sum()
    }
}
