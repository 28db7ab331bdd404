//! The built-in routing policies. Each scores every worker, and the lowest score wins.

use serde::Deserialize;

use super::{Entry, Offer, balanced};

/// With every worker idle, `product` would follow the smallest overlap, and so starve all workers but one.
const SMALLEST_USEFUL_SHARE: f64 = 0.1;
/// How many of the least loaded workers `load_gated` compares, unless its settings say.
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

impl Formula {
    pub fn scores(&self, offer: &Offer) -> Vec<f64> {
        let prompt = offer.prompt_tokens;
        match self {
            Self::Balanced => balanced::scores(offer),
            Self::Product => {
                let hits_count = offer.best_hit > SMALLEST_USEFUL_SHARE * prompt;
                offer.score_each(|&Entry { hit, load, .. }| {
                    let new = if hits_count { prompt - hit } else { prompt };
                    (load.queued_tokens as f64 + new.max(1.0)) * (load.requests + 1) as f64
                })
            }
            Self::Dynamo => offer.score_each(|&Entry { hit, load, .. }| {
                (load.queued_tokens + load.active_tokens) as f64 + prompt - hit
            }),
            Self::LeastLoaded => offer.score_each(|worker| worker.load.active_tokens as f64),
            Self::RoundRobin => offer.score_each(|_| 0.0),
            Self::Affinity(settings) => settings.scores(offer),
        }
    }
}

impl Affinity {
    fn scores(&self, offer: &Offer) -> Vec<f64> {
        let prompt = offer.prompt_tokens;
        // Weights above one can credit more than there is.
        let hit = |worker: &Entry| worker.hit.min(prompt);
        if self.hit_rate_threshold > 0.0 && offer.best_hit.min(prompt) <= self.hit_rate_threshold * prompt {
            return Formula::LeastLoaded.scores(offer);
        }
        match self.mode {
            Mode::Unified => offer.score_each(|worker| {
                self.prefill_load_scale * (prompt - self.overlap_credit * hit(worker)).max(0.0)
                    + self.load_weight * worker.load.active_tokens as f64
            }),
            Mode::LoadGated => self.gated(&offer.entries, hit),
        }
    }

    /// Zero for the best hit among the lightest workers, and infinite for all others.
    fn gated(&self, workers: &[Entry], hit: impl Fn(&Entry) -> f64) -> Vec<f64> {
        let gate = if self.load_gate_topn == 0 { DEFAULT_GATE } else { self.load_gate_topn };
        let mut lightest: Vec<_> = workers.iter().map(|worker| worker.load.active_tokens).zip(0..).collect();
        if gate < lightest.len() {
            lightest.select_nth_unstable(gate);
            lightest.truncate(gate);
        }
        let hit = |&(_, at): &(i64, usize)| hit(&workers[at]);
        let mut scores = vec![f64::INFINITY; workers.len()];
        if let Some((_, best)) = lightest.into_iter().min_by(|a, b| hit(b).total_cmp(&hit(a)).then(a.cmp(b)))
        {
            scores[best] = 0.0;
        }
        scores
    }
}
