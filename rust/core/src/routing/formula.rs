//! The built-in routing policies. Each scores every worker, and the lowest score wins.

use serde::Deserialize;

use super::{Load, Offer};

/// With every worker idle any score follows the smallest overlap, so a shared header would starve the rest.
const SMALLEST_USEFUL_SHARE: f64 = 0.1;
/// Computing a token again also delays whoever queues behind it, and evicts what someone else would have hit.
const RECOMPUTE_WEIGHT: f64 = 3.0;
/// A token in flight costs a little too, or every request for a fully cached prompt would go to one worker.
const ACTIVE_WEIGHT: f64 = 1.0 / 32.0;
/// So many requests in flight double a worker's cost, which keeps decoding workers balanced.
const CROWD: f64 = 16.0;
const DEFAULT_GATE: usize = 2;

/// The settings of `MindIE-Motor`'s `kv_cache_affinity`.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Affinity {
    mode: Mode,
    load_weight: f64,
    overlap_credit: f64,
    prefill_load_scale: f64,
    load_gate_topn: usize,
    hit_rate_threshold: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    Unified,
    LoadGated,
}

/// `docs/coordinator.md` has the formulas.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Formula {
    Balanced,
    Product,
    Dynamo,
    LeastLoaded,
    RoundRobin,
    Affinity(Affinity),
}

/// One worker, in the units of a score.
struct Terms {
    hit: f64,
    requests: f64,
    active: f64,
    queued: f64,
}

fn score_each(hits: &[f64], loads: &[Load], score: impl Fn(Terms) -> f64) -> Vec<f64> {
    let terms = |(&hit, load): (&f64, &Load)| Terms {
        hit,
        requests: load.requests as f64,
        active: load.active_tokens as f64,
        queued: load.queued_tokens as f64,
    };
    hits.iter().zip(loads).map(terms).map(score).collect()
}

impl Formula {
    pub fn scores(&self, offer: &Offer) -> Vec<f64> {
        let (prompt, hits, loads) = (offer.prompt_tokens, &offer.hits, &offer.loads);
        let counts = hits.iter().any(|&hit| hit > SMALLEST_USEFUL_SHARE * prompt);
        let new = |worker: &Terms| if counts { prompt - worker.hit } else { prompt };
        match self {
            Self::Balanced => balanced(offer),
            Self::Product => score_each(hits, loads, |worker| {
                (worker.queued + new(&worker).max(1.0)) * (worker.requests + 1.0)
            }),
            Self::Dynamo => {
                score_each(hits, loads, |worker| worker.queued + prompt - worker.hit + worker.active)
            }
            Self::LeastLoaded => score_each(hits, loads, |worker| worker.active),
            Self::RoundRobin => score_each(hits, loads, |_| 0.0),
            Self::Affinity(settings) => settings.scores(prompt, hits, loads),
        }
    }
}

fn balanced(offer: &Offer) -> Vec<f64> {
    let mut scores = score_each(&offer.hits, &offer.loads, |worker| {
        let new = offer.prompt_tokens - worker.hit.max(offer.worth_copying);
        (worker.queued + RECOMPUTE_WEIGHT * new + ACTIVE_WEIGHT * worker.active) * (CROWD + worker.requests)
    });
    if offer.starts_conversation {
        scores.iter_mut().zip(&offer.occupied).for_each(|(score, occupied)| *score += 4.0 * occupied);
    }
    scores
}

impl Affinity {
    fn scores(&self, prompt: f64, hits: &[f64], loads: &[Load]) -> Vec<f64> {
        // Weights above one can credit more than there is.
        let hits: Vec<_> = hits.iter().map(|hit| hit.min(prompt)).collect();
        if self.hit_rate_threshold > 0.0 && hits.iter().all(|&hit| hit <= self.hit_rate_threshold * prompt) {
            return score_each(&hits, loads, |worker| worker.active);
        }
        match self.mode {
            Mode::Unified => score_each(&hits, loads, |worker| {
                self.prefill_load_scale * (prompt - self.overlap_credit * worker.hit).max(0.0)
                    + self.load_weight * worker.active
            }),
            Mode::LoadGated => self.gated(&hits, loads),
        }
    }

    /// Zero for the best hit among the lightest workers, and infinite for all others.
    fn gated(&self, hits: &[f64], loads: &[Load]) -> Vec<f64> {
        let gate = if self.load_gate_topn == 0 { DEFAULT_GATE } else { self.load_gate_topn };
        let mut lightest: Vec<_> = loads.iter().map(|load| load.active_tokens).zip(0..hits.len()).collect();
        if gate < lightest.len() {
            lightest.select_nth_unstable(gate);
            lightest.truncate(gate);
        }
        let best = lightest.into_iter().min_by(|a, b| hits[b.1].total_cmp(&hits[a.1]).then(a.cmp(b)));
        (0..hits.len())
            .map(|at| if best.is_some_and(|best| best.1 == at) { 0.0 } else { f64::INFINITY })
            .collect()
    }
}
