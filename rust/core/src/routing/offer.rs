//! One prompt, and the workers that may take it: all that a policy scores.

use super::Load;

/// The lists have one entry for each worker, the one that was chosen longest ago first.
#[derive(Default)]
pub struct Offer {
    pub prompt_tokens: f64,
    /// Cached tokens, each weighted by the tier that holds it.
    pub hits: Vec<f64>,
    pub loads: Vec<Load>,
    /// How much room each worker's recent conversations take in its cache, in tokens.
    pub(super) occupied: Vec<f64>,
    /// The length of the prefix that the prompt shares with several other conversations.
    pub(super) header: f64,
    /// How much of that is in such demand that more workers should hold it.
    pub(super) worth_copying: f64,
    pub(super) starts_conversation: bool,
}

impl Offer {
    /// An offer that knows nothing of earlier prompts.
    pub fn new(prompt_tokens: f64, hits: Vec<f64>, loads: Vec<Load>) -> Self {
        Self { prompt_tokens, occupied: vec![0.0; hits.len()], hits, loads, ..Self::default() }
    }
}
