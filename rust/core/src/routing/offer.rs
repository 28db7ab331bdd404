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
    pub(super) best_hit: f64,
    pub(super) least_occupied: f64,
    /// Those with a prefill in hand.
    pub(super) busy_workers: usize,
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
        Self::of(prompt_tokens, workers.into_iter().map(entry))
    }

    /// Sums the entries up as they are made, since each further pass over thousands of workers shows.
    #[inline]
    pub(super) fn of(prompt_tokens: f64, entries: impl Iterator<Item = Entry>) -> Self {
        let (mut best_hit, mut least_occupied, mut busy_workers) = (0.0, f64::INFINITY, 0);
        let mut listed = Vec::with_capacity(entries.size_hint().0);
        for entry in entries {
            best_hit = if entry.hit > best_hit { entry.hit } else { best_hit };
            least_occupied = if entry.occupied < least_occupied { entry.occupied } else { least_occupied };
            busy_workers += usize::from(entry.load.queued_tokens > 0);
            listed.push(entry);
        }
        Self { prompt_tokens, entries: listed, best_hit, least_occupied, busy_workers, ..Self::default() }
    }

    pub(super) fn score_each(&self, score: impl Fn(&Entry) -> f64) -> Vec<f64> {
        self.entries.iter().map(score).collect()
    }
}
