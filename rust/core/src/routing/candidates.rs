//! The workers that a router chooses among: what each has in hand, and whose turn it is.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::load::{Load, Workload};
use super::recent::{RecentPrompts, Token};
use super::traffic::Traffic;
use super::{Entry, Offer, Worker, balanced};
use crate::types::matches::{Match, Matches};

/// So many idle workers that have left keep their turn, in case they return.
const MOST_ABSENT: usize = 256;
/// vLLM's default.
const USUAL_BLOCK_SIZE: u64 = 16;

/// What the conductor and the router's own failures say of a worker.
#[derive(Clone, Copy, Default)]
pub struct Status {
    /// A worker is offered only if none with a lower number is left.
    pub avoidance: u8,
    /// Zero if it is not known.
    pub block_size: u32,
    /// Without events, the router's own choices are all that shows what the worker holds.
    pub lacks_events: bool,
}

#[derive(Default)]
struct Candidate {
    instance: Box<str>,
    rank: u32,
    is_present: bool,
    status: Status,
    workload: Workload,
    /// See `Entry`.
    occupied: f64,
    /// When it was last chosen; zero if never.
    turn: u64,
}

impl Candidate {
    fn worker(&self) -> Worker<'_> {
        (&self.instance, self.rank)
    }

    fn block_size(&self, default: u32) -> u32 {
        if self.status.block_size > 0 { self.status.block_size } else { default }
    }

    /// How far shared pool blocks would take the worker.
    fn pooled_tokens(&self, found: &Match, default_block_size: u32) -> u64 {
        u64::from(found.shared_end) * u64::from(self.block_size(default_block_size))
    }
}

pub struct Request<'a> {
    /// The prompt, or as much of its start as is known.
    pub tokens: &'a [Token],
    /// The prompt's length, or an estimate of it.
    pub length: u64,
    /// The most that can be a hit: an engine always computes the last token.
    pub reusable: u64,
    /// Whatever else splits the cache: the adapter, the salt and the media.
    pub identity: &'a str,
    pub matches: Option<&'a Matches>,
    /// What a token on the device, on CPU and on disk counts for.
    pub credits: [f64; 3],
    pub now: f64,
}

/// Who is behind each entry of an offer.
pub struct Shortlist {
    replacements: u64,
    slots: Vec<usize>,
    /// By slot: the tokens that the router's own choices credit it with.
    remembered: Vec<usize>,
}

pub struct Choice<'a> {
    pub worker: Worker<'a>,
    pub confirmed_tokens: u64,
    pub predicted_tokens: u64,
    pub queued_tokens: u64,
    /// For `withdraw`.
    pub ticket: u64,
}

#[derive(Default)]
pub struct Candidates {
    /// A candidate keeps its slot in this list for as long as it is known.
    slots: Vec<Candidate>,
    free: Vec<usize>,
    /// Slots in the order of an answer.
    by_name: Vec<usize>,
    /// The slots of those that are present, longest ago chosen first.
    queue: Vec<usize>,
    recent: RecentPrompts,
    traffic: Traffic,
    avoids_any: bool,
    turns: u64,
    replacements: u64,
    seed: u64,
    /// Whether the very first tie goes to the worker that was listed first, whatever the seed.
    starts_as_listed: bool,
    memory_secs: f64,
    /// If it is not zero, remembered hits are whole blocks, of this size unless a worker's is known.
    block_size: u32,
}

impl Candidates {
    pub fn new(seed: u64, starts_as_listed: bool, memory_secs: f64, block_size: u32) -> Self {
        Self { seed, starts_as_listed, memory_secs, block_size, ..Self::default() }
    }

    /// A worker keeps its bookings and its turn, even if it is away for a while.
    pub fn replace<'a>(&mut self, workers: impl IntoIterator<Item = (Worker<'a>, Status)>) {
        self.replacements += 1;
        let least = self.queue.iter().map(|&slot| self.slots[slot].occupied).reduce(f64::min);
        let was_present: Vec<_> =
            self.slots.iter_mut().map(|one| std::mem::take(&mut one.is_present)).collect();
        let (mut gained_events, mut first_listed) = (Vec::new(), None);
        for (worker, status) in workers {
            let slot = self.admit(worker);
            first_listed.get_or_insert(slot);
            let candidate = &mut self.slots[slot];
            if candidate.status.lacks_events && !status.lacks_events {
                gained_events.push(slot);
            }
            // One that returns still has its cache, so it is owed no share of what it missed.
            if candidate.turn > 0 && !was_present[slot] {
                candidate.occupied = candidate.occupied.max(least.unwrap_or(0.0));
            }
            (candidate.is_present, candidate.status) = (true, status);
        }
        self.withdraw_all(gained_events);
        self.drop_long_absent();
        self.queue = self.by_name.iter().copied().filter(|&slot| self.slots[slot].is_present).collect();
        // The seed orders those that were never chosen, so that routers do not all start with the same one.
        let leader = first_listed.filter(|_| self.starts_as_listed);
        self.queue.sort_by_cached_key(|&slot| {
            let Candidate { instance, rank, turn, .. } = &self.slots[slot];
            let shuffled = xxh3_64_with_seed(instance.as_bytes(), self.seed.wrapping_add((*rank).into()));
            (*turn, Some(slot) != leader, shuffled)
        });
        self.note_avoidance();
    }

    pub fn set_avoidance(&mut self, worker: Worker, avoidance: u8) {
        if let Some(slot) = self.slot(worker) {
            self.slots[slot].status.avoidance = avoidance;
            self.note_avoidance();
        }
    }

    fn note_avoidance(&mut self) {
        self.avoids_any = self.queue.iter().any(|&slot| self.slots[slot].status.avoidance > 0);
    }

    pub fn loads(&self, now: f64) -> impl Iterator<Item = (Worker<'_>, Load)> {
        self.queue.iter().map(move |&slot| (self.slots[slot].worker(), self.slots[slot].workload.load(now)))
    }

    /// Adds to a worker's load.
    pub fn book(&mut self, worker: Worker, change: Load, now: f64) {
        let slot = self.admit(worker);
        self.slots[slot].workload.book(change, now);
    }

    /// Takes a request's tokens out of its worker's queue.
    pub fn end_prefill(&mut self, worker: Worker, queued_tokens: i64, now: f64) {
        if let Some(slot) = self.slot(worker).filter(|_| queued_tokens > 0) {
            let secs = self.slots[slot].workload.end_prefill(queued_tokens, now);
            self.traffic.prefill_rate.add(queued_tokens as f64, secs);
        }
    }

    /// Takes an engine's own count of its requests, this router's among them.
    pub fn report(&mut self, worker: Worker, running: u32, waiting: u32, now: f64) {
        if let Some(slot) = self.slot(worker) {
            self.slots[slot].workload.report(running, waiting, &self.traffic, now);
        }
    }

    /// A prompt no longer counts as cached on the worker that it was sent to.
    pub fn withdraw(&mut self, ticket: u64) {
        self.recent.withdraw(ticket);
    }

    /// With `only`, that worker is offered however much it is avoided.
    pub fn offer<'a>(
        &mut self,
        request: &Request,
        only: Option<Worker>,
        excluded: impl IntoIterator<Item = Worker<'a>>,
    ) -> (Offer, Shortlist) {
        self.recent
            .expire(request.now, |slot| self.slots[slot].status.lacks_events && self.memory_secs > 0.0);
        let mut remembered = vec![0; self.slots.len()];
        let identity = xxh3_64(request.identity.as_bytes());
        let forks = self
            .recent
            .recall(identity, request.tokens, self.horizon(), |slot, tokens| remembered[slot] = tokens);
        let confirmed = self.confirmed_hits(request);
        let slots = self.eligible(only, excluded);
        let (rate, mut longest_cached) = (self.traffic.prefill_rate.get(), 0.0_f64);
        let entry = |&slot: &usize| {
            let Candidate { status, workload, occupied, .. } = &self.slots[slot];
            let mut hit = confirmed[slot];
            if remembered[slot] > 0 && remembered[slot] as f64 * request.credits[0] > hit {
                let usable = self.usable(slot, remembered[slot], request) as f64;
                hit = hit.max((usable * request.credits[0]).round_ties_even());
            }
            if hit > longest_cached {
                longest_cached = longest_cached.max(if status.lacks_events { hit } else { confirmed[slot] });
            }
            let (load, backlog) = if workload.is_idle(request.now) {
                (Load::default(), 0.0)
            } else {
                (workload.load(request.now), workload.backlog(rate, request.now))
            };
            Entry { hit, load, backlog, occupied: *occupied }
        };
        let mut offer = Offer {
            utilization: self.traffic.utilization.get(),
            conversation_tokens: self.traffic.conversation_tokens.get(),
            ..Offer::of(request.length as f64, slots.iter().map(entry))
        };
        offer.kinship = balanced::kinship(&offer, &forks, longest_cached);
        (offer, Shortlist { replacements: self.replacements, slots, remembered })
    }

    /// Books the request on an offer's `chosen` entry, unless the workers have been replaced since the offer.
    pub fn take(
        &mut self,
        request: &Request,
        offer: &Offer,
        shortlist: &Shortlist,
        chosen: usize,
    ) -> Option<Choice<'_>> {
        if shortlist.replacements != self.replacements {
            return None;
        }
        let slot = shortlist.slots[chosen];
        let place = self.queue.iter().position(|&other| other == slot)?;
        self.queue[place..].rotate_left(1);
        self.turns += 1;
        let (identity, horizon) = (xxh3_64(request.identity.as_bytes()), self.horizon());
        let ticket = self.recent.add(identity, request.tokens, horizon, slot, request.now + self.memory_secs);
        let queued_tokens = request.length.saturating_sub(offer.entries[chosen].hit as u64);
        self.traffic.add(offer, queued_tokens as f64, request.now);
        if self.turns.is_multiple_of(self.queue.len() as u64) {
            self.slots.iter_mut().for_each(|candidate| candidate.occupied *= balanced::OCCUPANCY_KEPT);
        }
        let remembered = self.usable(slot, shortlist.remembered[slot], request);

        let candidate = &mut self.slots[slot];
        candidate.turn = self.turns;
        candidate.occupied += balanced::occupancy(offer);
        let booking = Load {
            requests: 1,
            active_tokens: request.length.cast_signed(),
            queued_tokens: queued_tokens.cast_signed(),
        };
        candidate.workload.book(booking, request.now);
        let found = request.matches.and_then(|matches| matches.get(&candidate.instance, candidate.rank));
        let confirmed_tokens = found.map_or(0, |found| found.matched_tokens);
        let pooled = found.map_or(0, |found| candidate.pooled_tokens(found, self.block_size));
        let predicted_tokens = confirmed_tokens.max(remembered).max(pooled.min(request.reusable));
        Some(Choice { worker: candidate.worker(), confirmed_tokens, predicted_tokens, queued_tokens, ticket })
    }

    /// So many requests show how traffic is divided among this many workers.
    fn horizon(&self) -> f64 {
        (16 * self.queue.len()).max(128) as f64
    }

    /// By slot: the tokens that the conductor's answer credits it with.
    fn confirmed_hits(&self, request: &Request) -> Vec<f64> {
        let mut hits = vec![0.0; self.slots.len()];
        let mut rest = self.by_name.iter().map(|&slot| (slot, &self.slots[slot])).peekable();
        // Most workers hold only the common prefix, and neighbours then share one answer.
        let mut last: Option<(&Match, f64)> = None;
        for (worker, found) in request.matches.into_iter().flat_map(Matches::iter) {
            while let Some(&(slot, candidate)) = rest.peek() {
                let order = candidate.worker().cmp(&worker);
                if order.is_eq() {
                    let same = last.filter(|&(answer, _)| std::ptr::eq(answer, found));
                    let own = same.map_or_else(|| found.credited_tokens(request.credits), |(_, own)| own);
                    last = Some((found, own));
                    hits[slot] = own;
                    if found.shared_end > 0 {
                        let pooled = candidate.pooled_tokens(found, self.block_size);
                        let beyond = pooled.saturating_sub(found.matched_tokens) as f64;
                        hits[slot] += (beyond * request.credits[1]).round_ties_even();
                    }
                }
                if order.is_le() {
                    rest.next();
                }
                if order.is_ge() {
                    break;
                }
            }
        }
        hits
    }

    /// How many of the tokens that a worker was sent it can reuse.
    fn usable(&self, slot: usize, remembered: usize, request: &Request) -> u64 {
        let tokens = request.reusable.min(remembered as u64);
        match self.block_size {
            // Nothing tells the block size, and so short a prefix is probably no block at all.
            0 if request.matches.is_none() && tokens < USUAL_BLOCK_SIZE => 0,
            0 => tokens,
            size => tokens - tokens % u64::from(self.slots[slot].block_size(size)),
        }
    }

    /// The least avoided of those that are not excluded, by turn.
    fn eligible<'a>(
        &self,
        only: Option<Worker>,
        excluded: impl IntoIterator<Item = Worker<'a>>,
    ) -> Vec<usize> {
        let mut slots = match only {
            Some(worker) => {
                self.slot(worker).into_iter().filter(|&slot| self.slots[slot].is_present).collect()
            }
            None => self.queue.clone(),
        };
        let mut excluded: Vec<_> = excluded.into_iter().filter_map(|worker| self.slot(worker)).collect();
        if !excluded.is_empty() {
            excluded.sort_unstable();
            slots.retain(|slot| excluded.binary_search(slot).is_err());
        }
        let avoidance = |&slot: &usize| self.slots[slot].status.avoidance;
        if self.avoids_any {
            let least = slots.iter().map(avoidance).min();
            slots.retain(|slot| Some(avoidance(slot)) == least);
        }
        slots
    }

    fn place(&self, worker: Worker) -> Result<usize, usize> {
        self.by_name.binary_search_by(|&slot| self.slots[slot].worker().cmp(&worker))
    }

    fn slot(&self, worker: Worker) -> Option<usize> {
        self.place(worker).ok().map(|place| self.by_name[place])
    }

    /// The worker's slot. A worker that is not known gets one, as absent.
    fn admit(&mut self, worker: Worker) -> usize {
        let place = self.place(worker).unwrap_or_else(|place| {
            let slot = self.free.pop().unwrap_or_else(|| {
                self.slots.push(Candidate::default());
                self.slots.len() - 1
            });
            self.slots[slot] =
                Candidate { instance: worker.0.into(), rank: worker.1, ..Candidate::default() };
            self.by_name.insert(place, slot);
            place
        });
        self.by_name[place]
    }

    fn drop_long_absent(&mut self) {
        let is_idle = |one: &Candidate| !one.is_present && !one.workload.has_bookings();
        let mut absent: Vec<_> =
            self.by_name.iter().copied().filter(|&slot| is_idle(&self.slots[slot])).collect();
        absent.sort_unstable_by_key(|&slot| self.slots[slot].turn);
        absent.truncate(absent.len().saturating_sub(MOST_ABSENT));
        absent.sort_unstable();
        self.by_name.retain(|slot| absent.binary_search(slot).is_err());
        self.free.extend(&absent);
        self.withdraw_all(absent);
    }

    fn withdraw_all(&mut self, mut slots: Vec<usize>) {
        if !slots.is_empty() {
            slots.sort_unstable();
            self.recent.withdraw_all(|slot| slots.binary_search(&slot).is_ok());
        }
    }
}
