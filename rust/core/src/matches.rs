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
    pub fn credited_tokens(&self, [npu, cpu, disk]: [f64; 3]) -> u64 {
        // Taken from the ends, because overlapping counts would credit a block twice.
        let on_cpu = self.cpu_blocks.min(self.cpu_end.saturating_sub(self.npu_end));
        let on_disk = self.end() - self.npu_end - on_cpu;
        let blocks = f64::from(self.npu_end) * npu + f64::from(on_cpu) * cpu + f64::from(on_disk) * disk;
        (blocks * (self.matched_tokens as f64 / f64::from(self.end().max(1)))).round_ties_even() as u64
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

/// A model's workers, seated in order of instance and rank.
#[derive(Debug, Default)]
pub(crate) struct Roster {
    pub instances: Vec<Instance>,
    /// (instance, rank) by seat.
    pub seats: Vec<(u32, u32)>,
    /// Made when first needed; a router looks up every worker.
    by_worker: OnceLock<HashTable<u32>>,
}

impl Roster {
    /// The workers must come in order.
    pub fn new<'a>(workers: impl IntoIterator<Item = (&'a str, u32)>) -> Self {
        let mut roster = Self::default();
        for (name, rank) in workers {
            let seats_end = roster.seats.len() as u32 + 1;
            match roster.instances.last_mut() {
                Some(last) if *last.name == *name => last.seats_end = seats_end,
                _ => {
                    let plain = name.bytes().all(|byte| byte >= b' ' && byte != b'"' && byte != b'\\');
                    roster.instances.push(Instance { name: name.into(), plain, seats_end });
                }
            }
            roster.seats.push((roster.instances.len() as u32 - 1, rank));
        }
        roster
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

/// The workers that match, in order of instance and rank.
#[derive(Clone, Debug, Default)]
pub struct Matches {
    pub(crate) roster: Arc<Roster>,
    /// By ascending seat.
    pub(crate) rows: Vec<(u32, Match)>,
}

impl Matches {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn get(&self, instance: &str, rank: u32) -> Option<&Match> {
        let row = self.rows.binary_search_by_key(&self.roster.seat((instance, rank))?, |&(seat, _)| seat);
        row.ok().map(|row| &self.rows[row].1)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = ((&str, u32), &Match)> {
        self.rows.iter().map(|(seat, found)| (self.roster.worker(*seat), found))
    }
}
