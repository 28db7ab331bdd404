//! Drives an index through a workload, timing nothing but the index's own calls.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Duration;

use crate::clock::ThreadClock;
use crate::workload::{Step, Workload, content};

pub trait Contender: Sync {
    type Content;
    type Event;
    /// What a thread keeps for the workers whose events it applies.
    type Writer;

    fn new(workers: usize, block_size: u32) -> Self;
    fn writer(&self) -> Self::Writer;
    fn content(hash: u64) -> Self::Content;
    fn prepare(&self, step: &Step, events: &mut Vec<Self::Event>);
    /// Returns the CPU time that it took.
    fn apply(&self, writer: &mut Self::Writer, events: Vec<Self::Event>) -> Duration;
    /// Returns the answer's digest.
    fn look_up(&self, prompt: &[Self::Content]) -> u64;
}

#[derive(Default)]
pub struct Cost {
    pub lookups: Duration,
    pub events: Duration,
    pub wrong: usize,
}

/// In each round the threads share out the lookups, and then the workers. So every answer is determined.
pub fn replay<I: Contender>(workload: &Workload, threads: usize) -> Cost {
    let index = &I::new(workload.workers, workload.block_size);
    let together = &Barrier::new(threads);
    std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads)
            .map(|thread| scope.spawn(move || replay_share(index, workload, together, thread, threads)))
            .collect();
        let costs = running.into_iter().map(|thread| thread.join().expect("the index panicked"));
        costs.fold(Cost::default(), |sum, cost| Cost {
            lookups: sum.lookups + cost.lookups,
            events: sum.events + cost.events,
            wrong: sum.wrong + cost.wrong,
        })
    })
}

fn replay_share<I: Contender>(
    index: &I,
    workload: &Workload,
    together: &Barrier,
    thread: usize,
    threads: usize,
) -> Cost {
    let mut writer = index.writer();
    let mut cost = Cost::default();
    for round in &workload.rounds {
        let lookups = round.lookups.chunks(round.lookups.len().div_ceil(threads)).nth(thread).unwrap_or(&[]);
        let prompts: Vec<Vec<I::Content>> = lookups
            .iter()
            .map(|lookup| lookup.blocks.iter().map(|&block| I::content(content(block))).collect())
            .collect();
        together.wait();
        cost.lookups += ThreadClock::CURRENT.time(|| {
            for (lookup, prompt) in lookups.iter().zip(&prompts) {
                let digest = black_box(index.look_up(prompt));
                cost.wrong += usize::from(lookup.digest.is_some_and(|truth| truth != digest));
            }
        });

        let mut events = Vec::new();
        for step in round.steps.iter().filter(|step| step.worker % threads == thread) {
            index.prepare(step, &mut events);
        }
        together.wait();
        cost.events += index.apply(&mut writer, events);
    }
    cost
}
