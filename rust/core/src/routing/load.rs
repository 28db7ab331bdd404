//! What a worker has in hand: this router's bookings, and what its engine reports beyond them.

use std::ops::Add;

/// An engine's report counts for this long, so that one that stops reporting leaves no load behind.
const REPORT_SECS: f64 = 5.0;

/// Open requests, their prompt tokens, and the uncached tokens of those that await their first frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub requests: i64,
    pub active_tokens: i64,
    pub queued_tokens: i64,
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            requests: self.requests + other.requests,
            active_tokens: self.active_tokens + other.active_tokens,
            queued_tokens: self.queued_tokens + other.queued_tokens,
        }
    }
}

/// Running means over a router's recent requests, in tokens.
#[derive(Clone, Copy, Default)]
pub struct Typical {
    pub prompt: f64,
    /// What the chosen worker had to compute.
    pub new: f64,
    /// What comes after a shared header: a conversation's own part.
    pub own: f64,
    count: f64,
}

impl Typical {
    pub fn observe(&mut self, prompt: f64, new: f64, own: f64) {
        const HORIZON: f64 = 128.0;
        self.count = HORIZON.min(self.count + 1.0);
        self.prompt += (prompt - self.prompt) / self.count;
        self.new += (new - self.new) / self.count;
        self.own += (own - self.own) / self.count;
    }
}

#[derive(Default)]
pub struct Workload {
    booked: Load,
    /// The booked requests that await their first frame.
    prefilling: i64,
    of_others: Load,
    report_ends: f64,
}

impl Workload {
    pub fn at(&self, now: f64) -> Load {
        if now < self.report_ends { self.booked + self.of_others } else { self.booked }
    }

    pub fn has_bookings(&self) -> bool {
        self.booked.requests > 0
    }

    pub fn book(&mut self, change: Load) {
        self.booked = self.booked + change;
        self.prefilling += change.queued_tokens.signum();
    }

    /// Engines count requests and not tokens, so others' requests are taken to be like this router's.
    pub fn report(&mut self, running: u32, waiting: u32, typical: Typical, now: f64) {
        let requests = (i64::from(running) + i64::from(waiting) - self.booked.requests).max(0);
        // The request that is being prefilled counts as running.
        let prefilling = i64::from(waiting) + i64::from(waiting > 0);
        let queued = (prefilling - self.prefilling).clamp(0, requests);
        self.of_others = Load {
            requests,
            active_tokens: (requests as f64 * typical.prompt) as i64,
            queued_tokens: (queued as f64 * typical.new) as i64,
        };
        self.report_ends = now + REPORT_SECS;
    }
}
