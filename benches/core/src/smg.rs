//! SMG's `ChainIndex`, through its lookup that allocates nothing.

use std::time::Duration;

use kv_index::{ChainBlockMap, ChainIndex, ContentHash, SequenceHash, StoredBlock};

use crate::clock::ThreadClock;
use crate::replay::Contender;
use crate::workload::{Step, content, digest};

pub struct Smg {
    index: ChainIndex,
    workers: usize,
}

pub struct Event {
    worker: u32,
    removed: Vec<SequenceHash>,
    parent: Option<SequenceHash>,
    stored: Vec<StoredBlock>,
}

impl Contender for Smg {
    type Content = ContentHash;
    type Event = Event;
    type Writer = Vec<ChainBlockMap>;

    fn new(workers: usize, _block_size: u32) -> Self {
        let index = ChainIndex::with_max_workers(workers);
        for worker in 0..workers {
            assert_eq!(index.intern_worker(&worker.to_string()).ok(), Some(worker as u32));
        }
        Self { index, workers }
    }

    fn writer(&self) -> Self::Writer {
        (0..self.workers).map(|_| ChainBlockMap::default()).collect()
    }

    fn content(hash: u64) -> ContentHash {
        ContentHash(hash)
    }

    fn prepare(&self, step: &Step, events: &mut Vec<Event>) {
        let block =
            |&name| StoredBlock { seq_hash: SequenceHash(name), content_hash: ContentHash(content(name)) };
        events.push(Event {
            worker: step.worker as u32,
            removed: step.removed.iter().copied().map(SequenceHash).collect(),
            parent: step.parent.map(SequenceHash),
            stored: step.stored.iter().map(block).collect(),
        });
    }

    fn apply(&self, maps: &mut Self::Writer, events: Vec<Event>) -> Duration {
        ThreadClock::CURRENT.time(|| {
            for event in &events {
                let map = &mut maps[event.worker as usize];
                if !event.removed.is_empty() {
                    self.index.apply_removed(event.worker, &event.removed, map);
                }
                self.index
                    .apply_stored(event.worker, &event.stored, event.parent, map)
                    .expect("a known parent");
            }
        })
    }

    fn look_up(&self, prompt: &[ContentHash]) -> u64 {
        let mut sum = 0;
        self.index.score_into(
            prompt,
            |hash| hash.0,
            false,
            |worker, blocks| sum += digest(worker.into(), blocks),
        );
        sum
    }
}
