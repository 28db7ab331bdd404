//! The workers that a router chooses among: what is booked on each, and whose turn it is.

use std::collections::BTreeMap;

use super::Load;
use crate::types::matches::Matches;

type Worker<'a> = (&'a str, u32);

struct Candidate {
    instance: Box<str>,
    rank: u32,
    load: Load,
    /// When it was last chosen.
    turn: u64,
}

impl Candidate {
    fn worker(&self) -> Worker<'_> {
        (&self.instance, self.rank)
    }
}

#[derive(Default)]
pub struct Candidates {
    /// In the order of an answer. One that has left stays while it has bookings.
    known: Vec<Candidate>,
    /// Those that may be chosen, by turn.
    queue: Vec<usize>,
    turns: u64,
    replacements: u64,
}

/// Those that may take one prompt, longest ago chosen first.
pub struct Offer {
    replacements: u64,
    numbers: Vec<usize>,
    /// Credited tokens.
    pub hits: Vec<f64>,
    pub loads: Vec<Load>,
}

impl Candidates {
    /// A worker keeps its bookings, even if it is away for a while.
    pub fn replace<'a>(&mut self, workers: impl IntoIterator<Item = Worker<'a>>) {
        self.replacements += 1;
        let mut wanted = BTreeMap::new();
        for worker in workers {
            self.turns += 1;
            wanted.entry(worker).or_insert(self.turns);
        }
        let new = wanted.iter().filter(|&(&worker, _)| self.number(worker).is_none());
        let new: Vec<_> = new
            .map(|(&(instance, rank), &turn)| Candidate {
                instance: instance.into(),
                rank,
                load: Load::default(),
                turn,
            })
            .collect();
        self.known.retain(|known| known.load.requests > 0 || wanted.contains_key(&known.worker()));
        self.known.extend(new);
        self.known.sort_by(|left, right| left.worker().cmp(&right.worker()));
        self.queue =
            (0..self.known.len()).filter(|&at| wanted.contains_key(&self.known[at].worker())).collect();
        self.queue.sort_unstable_by_key(|&at| self.known[at].turn);
    }

    pub fn loads(&self) -> impl Iterator<Item = (Worker<'_>, Load)> {
        self.queue.iter().map(|&at| (self.known[at].worker(), self.known[at].load))
    }

    /// Adds to a worker's load.
    pub fn book(&mut self, worker: Worker, change: Load) {
        if let Some(at) = self.number(worker) {
            let load = &mut self.known[at].load;
            load.requests += change.requests;
            load.active_tokens += change.active_tokens;
            load.queued_tokens += change.queued_tokens;
        }
    }

    /// `expected` are tokens that a worker is about to have on its device, whatever `matches` say.
    pub fn offer<'a>(
        &self,
        matches: Option<&Matches>,
        credits: [f64; 3],
        expected: impl IntoIterator<Item = (Worker<'a>, u64)>,
        excluded: impl IntoIterator<Item = Worker<'a>>,
    ) -> Offer {
        let mut hits = vec![0.0; self.known.len()];
        let mut rest = self.known.iter().zip(&mut hits).peekable();
        for (worker, found) in matches.into_iter().flat_map(Matches::iter) {
            while rest.next_if(|(known, _)| known.worker() < worker).is_some() {}
            if let Some((_, hit)) = rest.next_if(|(known, _)| known.worker() == worker) {
                *hit = found.credited_tokens(credits);
            }
        }
        for (at, tokens) in
            expected.into_iter().filter_map(|(worker, tokens)| Some((self.number(worker)?, tokens)))
        {
            hits[at] = hits[at].max((tokens as f64 * credits[0]).round_ties_even());
        }
        let mut is_excluded = vec![false; self.known.len()];
        excluded.into_iter().filter_map(|worker| self.number(worker)).for_each(|at| is_excluded[at] = true);
        let mut numbers = self.queue.clone();
        numbers.retain(|&at| !is_excluded[at]);
        Offer {
            hits: numbers.iter().map(|&at| hits[at]).collect(),
            loads: numbers.iter().map(|&at| self.known[at].load).collect(),
            numbers,
            replacements: self.replacements,
        }
    }

    /// Sends the chosen one of an offer to the end of the queue, unless the workers have been replaced since.
    pub fn take(&mut self, offer: &Offer, chosen: usize) -> Option<Worker<'_>> {
        if offer.replacements != self.replacements {
            return None;
        }
        let number = offer.numbers[chosen];
        let place = self.queue.partition_point(|&at| self.known[at].turn < self.known[number].turn);
        self.queue[place..].rotate_left(1);
        self.turns += 1;
        self.known[number].turn = self.turns;
        Some(self.known[number].worker())
    }

    fn number(&self, worker: Worker) -> Option<usize> {
        self.known.binary_search_by(|known| known.worker().cmp(&worker)).ok()
    }
}
