//! The default policy. A score is what a request would cost on a worker, in tokens of prefill.
//!
//! A conversation's own history attracts it. A header that many conversations share attracts nobody, until
//! enough workers hold it. A new conversation goes where it displaces least. The constants come from
//! simulation; `docs/simulation.md` has the workloads.

use super::offer::{Kinship, Offer};
use super::recent::Fork;

/// Computing a token also evicts one that somebody else would have hit.
const IDLE_TOKEN_COST: f64 = 2.5;
/// On a busy fleet it also delays all who queue behind it.
const BUSY_TOKEN_COST: f64 = 4.0;
/// And it stalls each request that the worker is decoding.
const TOKEN_COST_PER_REQUEST: f64 = 1.0 / 32.0;
/// A token in flight costs a little too, or every request for a fully cached prompt would go to one worker.
const ACTIVE_TOKEN_COST: f64 = 1.0 / 32.0;
/// For each token of the conversations that a worker has more than the emptiest, up to so many of them.
const DISPLACED_TOKEN_COST: f64 = 0.06;
const MOST_DISPLACED: f64 = 3.0;

/// A header should be held by its share of the workers, and by some more so that each request has a choice.
const SPARE_HOLDERS: f64 = 1.25;
/// Hits are whole blocks, and lower tiers count for less, so a holder's hit may fall this short of a header.
const HELD_SHARE: f64 = 0.75;
/// A hit of less than this share of what is left to compute is a chance overlap, and no history.
const CHANCE_OVERLAP: f64 = 0.25;
/// A burst is at most so many prompts, each of which adds less than this share to one new prefix.
const BURST_BRANCHES: u32 = 8;
const BURST_SUFFIX: f64 = 1.0 / 8.0;

pub fn scores(offer: &Offer) -> Vec<f64> {
    let Kinship { worth_copying, starts_conversation, .. } = offer.kinship;
    let token_cost = IDLE_TOKEN_COST + BUSY_TOKEN_COST * offer.utilization;
    let displacement_cost =
        if starts_conversation { DISPLACED_TOKEN_COST * offer.conversation_tokens } else { 0.0 };
    offer.score_each(|worker| {
        let new = (offer.prompt_tokens - worker.hit.max(worth_copying)).max(1.0);
        let crowding = TOKEN_COST_PER_REQUEST * worker.load.requests as f64;
        worker.backlog
            + new * (token_cost + crowding)
            + ACTIVE_TOKEN_COST * worker.load.active_tokens as f64 * (1.0 + crowding)
            + displacement_cost * (worker.occupied - offer.least_occupied).min(MOST_DISPLACED)
    })
}

/// `forks` are the prompt's, shortest first. `longest_cached` is the best hit that is no longer being computed.
pub(super) fn kinship(offer: &Offer, forks: &[Fork], longest_cached: f64) -> Kinship {
    let header = forks.last().map_or(0.0, |fork| fork.tokens as f64);
    // A few short questions on one new document are served soonest by the worker that is computing it.
    let is_burst = forks.last().is_some_and(|fork| fork.branches <= BURST_BRANCHES)
        && longest_cached < HELD_SHARE * header
        && offer.prompt_tokens - header < BURST_SUFFIX * header;
    if is_burst {
        return Kinship { header, ..Kinship::default() };
    }
    let lacks_holders = |fork: &&Fork| {
        let wanted = SPARE_HOLDERS * fork.share * offer.entries.len() as f64;
        let holders = offer.entries.iter().filter(|worker| worker.hit >= HELD_SHARE * fork.tokens as f64);
        wanted > 1.0 && wanted > holders.count() as f64
    };
    let best = offer.best_hit;
    Kinship {
        header,
        worth_copying: forks.iter().rfind(lacks_holders).map_or(0.0, |fork| fork.tokens as f64),
        starts_conversation: best - header <= CHANCE_OVERLAP * (offer.prompt_tokens - best),
    }
}

/// What a request adds to the room that its worker's conversations take. A new conversation counts as one,
/// and each turn shows that one is still alive, and how large it is.
pub(super) fn occupancy(offer: &Offer) -> f64 {
    const TURN_WEIGHT: f64 = 1.0 / 3.0;
    let size = offer.prompt_tokens - offer.kinship.header;
    // Early on, a header that has not been recognised yet makes a conversation look far too large.
    let relative_size = (size / offer.conversation_tokens.max(1.0)).min(2.0);
    f64::from(u8::from(offer.kinship.starts_conversation)) + TURN_WEIGHT * relative_size
}

/// What is left of that room after as many requests as there are workers, since conversations end unseen.
pub(super) const OCCUPANCY_KEPT: f64 = 0.975;
