//! What a router's recent requests have been like.

use super::Offer;

/// A weighted mean over roughly the last hundred samples.
#[derive(Default)]
pub struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    pub fn get(&self) -> f64 {
        if self.weight > 0.0 { self.sum / self.weight } else { 0.0 }
    }

    /// `amount` is the sample times its weight.
    pub fn add(&mut self, amount: f64, weight: f64) {
        const KEPT: f64 = 0.99;
        (self.sum, self.weight) = (KEPT * self.sum + amount, KEPT * self.weight + weight);
    }
}

#[derive(Default)]
pub struct Traffic {
    pub prompt_tokens: Mean,
    /// What the chosen worker had to compute.
    pub computed_tokens: Mean,
    /// What comes after a shared header.
    pub conversation_tokens: Mean,
    /// The share of the workers that have a prefill in hand, over time.
    pub utilization: Mean,
    /// Tokens a second.
    pub prefill_rate: Mean,
    last_request: f64,
}

impl Traffic {
    pub fn add(&mut self, offer: &Offer, computed_tokens: f64, now: f64) {
        // A quiet night must not outweigh the morning's requests.
        const LONGEST_GAP_SECS: f64 = 30.0;
        self.prompt_tokens.add(offer.prompt_tokens, 1.0);
        self.computed_tokens.add(computed_tokens, 1.0);
        self.conversation_tokens.add(offer.prompt_tokens - offer.kinship.header, 1.0);
        let gap = (now - std::mem::replace(&mut self.last_request, now)).clamp(0.0, LONGEST_GAP_SECS);
        self.utilization.add(gap * offer.busy_workers as f64 / offer.entries.len() as f64, gap);
    }
}
