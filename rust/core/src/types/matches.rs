//! The answer to a query.

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use foldhash::fast::FixedState;
use hashbrown::HashTable;

/// One worker's answer. Ends are positions in blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Match {
    pub matched_tokens: u64,
    pub npu_blocks: u32,
    pub cpu_blocks: u32,
    pub disk_blocks: u32,
    pub npu_end: u32,
    pub cpu_end: u32,
    pub disk_end: u32,
    /// How far shared pool blocks would take the worker; zero unless that is beyond its match.
    pub shared_end: u32,
}

impl Match {
    pub fn end(&self) -> u32 {
        self.npu_end.max(self.cpu_end).max(self.disk_end)
    }

    /// The matched tokens, each weighted by the tier that serves it: device, CPU, disk.
    pub(crate) fn credited_tokens(&self, [npu, cpu, disk]: [f64; 3]) -> f64 {
        if self.end() == 0 {
            // No more than a tail, which lies inside the first block.
            return (self.matched_tokens as f64 * npu).round_ties_even();
        }
        // Taken from the ends, because overlapping counts would credit a block twice.
        let on_cpu = self.cpu_blocks.min(self.cpu_end.saturating_sub(self.npu_end));
        let on_disk = self.end() - self.npu_end - on_cpu;
        let blocks = f64::from(self.npu_end) * npu + f64::from(on_cpu) * cpu + f64::from(on_disk) * disk;
        (blocks * (self.matched_tokens as f64 / f64::from(self.end()))).round_ties_even()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Instance {
    pub name: Box<str>,
    /// Whether JSON can take the name as it is.
    pub plain: bool,
    /// Its workers end at this seat, and begin where the previous instance's end.
    pub seats_end: u32,
}

/// A model's workers in order of instance and rank. A worker's *seat* is its number in that order.
///
/// Aligned, so that queries which change the reference count do not share its cache line.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(crate) struct WorkerList {
    pub instances: Vec<Instance>,
    /// (instance, rank) by seat.
    pub seats: Vec<(u32, u32)>,
    /// Made when first needed; a coordinator may look up every worker.
    by_worker: OnceLock<HashTable<u32>>,
}

impl WorkerList {
    /// The workers must come in order.
    pub fn new<'a>(workers: impl IntoIterator<Item = (&'a str, u32)>) -> Self {
        let mut worker_list = Self::default();
        for (name, rank) in workers {
            let seats_end = worker_list.seats.len() as u32 + 1;
            match worker_list.instances.last_mut() {
                Some(last) if *last.name == *name => last.seats_end = seats_end,
                _ => {
                    let plain = name.bytes().all(|byte| byte >= b' ' && byte != b'"' && byte != b'\\');
                    worker_list.instances.push(Instance { name: name.into(), plain, seats_end });
                }
            }
            worker_list.seats.push((worker_list.instances.len() as u32 - 1, rank));
        }
        worker_list
    }

    fn seat(&self, worker: (&str, u32)) -> Option<u32> {
        let hash = |worker: (&str, u32)| FixedState::default().hash_one(worker);
        let by_worker = self.by_worker.get_or_init(|| {
            let mut table = HashTable::with_capacity(self.seats.len());
            for seat in 0..self.seats.len() as u32 {
                table.insert_unique(hash(self.worker(seat)), seat, |&seat| hash(self.worker(seat)));
            }
            table
        });
        by_worker.find(hash(worker), |&seat| self.worker(seat) == worker).copied()
    }

    fn worker(&self, seat: u32) -> (&str, u32) {
        let (instance, rank) = self.seats[seat as usize];
        (&self.instances[instance as usize].name, rank)
    }
}

/// Stands for no answer.
pub(crate) const NONE: u32 = u32::MAX;

/// The workers that match, in order of instance and rank.
#[derive(Clone, Debug, Default)]
pub struct Matches {
    pub(crate) worker_list: Arc<WorkerList>,
    /// Which of `answers` each seat has. It may be empty if they are.
    pub(crate) by_seat: Vec<u32>,
    /// Most workers hold just the common prefix, so neighbours share one answer.
    pub(crate) answers: Vec<Match>,
}

impl Matches {
    pub(crate) fn new(worker_list: Arc<WorkerList>) -> Self {
        Self { worker_list, by_seat: Vec::new(), answers: Vec::new() }
    }

    /// Gives seats their answers. `answer` is asked only where a seat's key is not that of the one before.
    #[inline]
    pub(crate) fn fill<K: Copy + PartialEq>(
        &mut self,
        keys: impl Iterator<Item = (usize, K)>,
        answer: impl Fn(K) -> Match,
    ) {
        self.by_seat.resize(self.worker_list.seats.len(), NONE);
        let (by_seat, mut previous, mut number) = (&mut self.by_seat[..], None, NONE);
        for (seat, key) in keys {
            if previous != Some(key) {
                let found = answer(key);
                (previous, number) = (Some(key), NONE);
                if found.matched_tokens > 0 || found.shared_end > 0 {
                    number = self.answers.len() as u32;
                    self.answers.push(found);
                }
            }
            by_seat[seat] = number;
        }
    }

    pub fn len(&self) -> usize {
        self.by_seat.iter().filter(|&&number| number != NONE).count()
    }

    pub fn is_empty(&self) -> bool {
        self.answers.is_empty()
    }

    pub fn get(&self, instance: &str, rank: u32) -> Option<&Match> {
        self.at(self.worker_list.seat((instance, rank))?)
    }

    pub(crate) fn at(&self, seat: u32) -> Option<&Match> {
        self.answers.get(*self.by_seat.get(seat as usize)? as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = ((&str, u32), &Match)> {
        let seats = self.worker_list.seats.iter().zip(&self.by_seat);
        seats.filter_map(|(&(instance, rank), &number)| {
            Some((
                (&*self.worker_list.instances[instance as usize].name, rank),
                self.answers.get(number as usize)?,
            ))
        })
    }
}
