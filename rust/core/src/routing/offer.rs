//! One prompt, and the workers that may take it: all that a policy scores.

use super::Load;

/// One worker of an offer.
#[derive(Clone, Copy)]
pub struct Entry {
    /// Its cached tokens of the prompt, each weighted by the tier that holds it.
    pub hit: f64,
    pub load: Load,
    /// The tokens that it probably has still to prefill before it could begin this one.
    pub(super) backlog: f64,
    /// The room that its recent conversations take in its cache, in typical conversations.
    pub(super) occupied: f64,
}

#[derive(Default)]
pub struct Offer {
    pub prompt_tokens: f64,
    /// The worker that was chosen longest ago comes first.
    pub entries: Vec<Entry>,
    pub(super) kinship: Kinship,
    /// The share of the time that workers have lately spent on prefill.
    pub(super) utilization: f64,
    /// The mean length of a conversation after its header.
    pub(super) conversation_tokens: f64,
}

/// How a prompt stands to earlier ones.
#[derive(Clone, Copy, Default)]
pub(super) struct Kinship {
    /// The length of the prefix that it shares with several other conversations.
    pub header: f64,
    /// How much of that is in such demand that more workers should hold it.
    pub worth_copying: f64,
    pub starts_conversation: bool,
}

impl Offer {
    /// An offer that knows nothing of earlier prompts.
    pub fn new(prompt_tokens: f64, workers: impl IntoIterator<Item = (f64, Load)>) -> Self {
        let entry =
            |(hit, load): (f64, Load)| Entry { hit, load, backlog: load.queued_tokens as f64, occupied: 0.0 };
        Self { prompt_tokens, entries: workers.into_iter().map(entry).collect(), ..Self::default() }
    }

    pub(super) fn best_hit(&self) -> f64 {
        self.entries.iter().fold(0.0, |best, entry| if entry.hit > best { entry.hit } else { best })
    }

    pub(super) fn score_each(&self, score: impl Fn(&Entry) -> f64) -> Vec<f64> {
        self.entries.iter().map(score).collect()
    }
}
