//! The workload file: native 64-bit words, with each list after its length.
//!
//! The number of workers and the block size, then rounds to the end of the file. A round is a list of
//! lookups and a list of steps, with their fields in the order below.

pub struct Workload {
    pub workers: usize,
    pub block_size: u32,
    pub rounds: Vec<Round>,
}

pub struct Round {
    pub lookups: Vec<Lookup>,
    pub steps: Vec<Step>,
}

pub struct Lookup {
    /// The true answer's [`digest`]; all ones in the file if it is not given.
    pub digest: Option<u64>,
    pub blocks: Vec<u64>,
}

/// One worker removes some blocks and then stores others, named by their engine hashes.
pub struct Step {
    pub worker: usize,
    /// Zero in the file at the start of a prompt.
    pub parent: Option<u64>,
    pub removed: Vec<u64>,
    pub stored: Vec<u64>,
}

/// One worker's share of an answer's digest, which is the sum of them.
pub fn digest(worker: u64, blocks: u32) -> u64 {
    (worker + 1) * u64::from(blocks).pow(2)
}

/// Stands for the hash of the tokens in the block with this engine hash.
pub fn content(block: u64) -> u64 {
    block.swap_bytes().wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Workload {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut words = Words(bytes);
        let (workers, block_size) = (words.one()? as usize, words.one()? as u32);
        let mut rounds = Vec::new();
        while !words.0.is_empty() {
            rounds.push(Round { lookups: words.list(Words::lookup)?, steps: words.list(Words::step)? });
        }
        Some(Self { workers, block_size, rounds })
    }

    /// How many blocks are looked up, and how many stored or removed.
    pub fn blocks(&self) -> (usize, usize) {
        let lookups = self.rounds.iter().flat_map(|round| &round.lookups);
        let steps = self.rounds.iter().flat_map(|round| &round.steps);
        (
            lookups.map(|lookup| lookup.blocks.len()).sum(),
            steps.map(|step| step.removed.len() + step.stored.len()).sum(),
        )
    }
}

struct Words<'a>(&'a [u8]);

impl Words<'_> {
    fn one(&mut self) -> Option<u64> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_ne_bytes(*word))
    }

    fn list<T>(&mut self, item: fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.one()?).map(|_| item(self)).collect()
    }

    fn lookup(&mut self) -> Option<Lookup> {
        let digest = Some(self.one()?).filter(|&digest| digest != u64::MAX);
        Some(Lookup { digest, blocks: self.list(Self::one)? })
    }

    fn step(&mut self) -> Option<Step> {
        Some(Step {
            worker: self.one()? as usize,
            parent: Some(self.one()?).filter(|&parent| parent != 0),
            removed: self.list(Self::one)?,
            stored: self.list(Self::one)?,
        })
    }
}
