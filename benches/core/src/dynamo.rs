//! Dynamo's compressed radix tree.
//!
//! It takes events only through a channel. Only the thread that applies them is timed, so neither its
//! thread pool nor the sending counts against it.

use std::sync::Arc;
use std::time::Duration;

use dynamo_kv_router::indexer::WorkerTask;
use dynamo_kv_router::protocols::{
    ExternalSequenceBlockHash, KvCacheEvent, KvCacheEventData, KvCacheRemoveData, KvCacheStoreData,
    KvCacheStoredBlockData,
};
use dynamo_kv_router::{ConcurrentRadixTreeCompressed, LocalBlockHash, RouterEvent, SyncIndexer};

use crate::clock::ThreadClock;
use crate::replay::Contender;
use crate::workload::{Step, content, digest};

pub struct Dynamo(Arc<ConcurrentRadixTreeCompressed>);

impl Contender for Dynamo {
    type Content = LocalBlockHash;
    type Event = WorkerTask;
    type Writer = (flume::Sender<WorkerTask>, ThreadClock);

    fn new(_workers: usize, _block_size: u32) -> Self {
        Self(Arc::new(ConcurrentRadixTreeCompressed::new()))
    }

    fn writer(&self) -> Self::Writer {
        let (sender, receiver) = flume::unbounded();
        let tree = Arc::clone(&self.0);
        (sender, ThreadClock::of(&std::thread::spawn(move || tree.worker(receiver, None))))
    }

    fn content(hash: u64) -> LocalBlockHash {
        LocalBlockHash(hash)
    }

    fn prepare(&self, step: &Step, events: &mut Vec<WorkerTask>) {
        let mut push = |data| {
            let event = KvCacheEvent { event_id: 0, data, dp_rank: 0 };
            events.push(WorkerTask::Event(RouterEvent::new(step.worker as u64, event)));
        };
        if !step.removed.is_empty() {
            let block_hashes = step.removed.iter().copied().map(ExternalSequenceBlockHash).collect();
            push(KvCacheEventData::Removed(KvCacheRemoveData { block_hashes }));
        }
        let block = |&name| KvCacheStoredBlockData {
            block_hash: ExternalSequenceBlockHash(name),
            tokens_hash: LocalBlockHash(content(name)),
            mm_extra_info: None,
        };
        push(KvCacheEventData::Stored(KvCacheStoreData {
            parent_hash: step.parent.map(ExternalSequenceBlockHash),
            start_position: None,
            blocks: step.stored.iter().map(block).collect(),
        }));
    }

    fn apply(&self, (sender, clock): &mut Self::Writer, events: Vec<WorkerTask>) -> Duration {
        let (flush, flushed) = tokio::sync::oneshot::channel();
        clock.time(|| {
            for task in events.into_iter().chain([WorkerTask::Flush(flush)]) {
                assert!(sender.send(task).is_ok(), "Dynamo's thread has ended");
            }
            flushed.blocking_recv().expect("Dynamo's thread has ended");
        })
    }

    fn look_up(&self, prompt: &[LocalBlockHash]) -> u64 {
        let found = self.0.find_matches(prompt, false);
        found.scores.iter().map(|(worker, &blocks)| digest(worker.worker_id, blocks)).sum()
    }
}
