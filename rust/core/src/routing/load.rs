//! What a worker has in hand: this router's bookings, and what its engine reports beyond them.

use std::ops::Add;

use super::traffic::Traffic;

/// An engine's report counts for this long, so that one that stops reporting leaves no load behind.
const REPORT_SECS: f64 = 5.0;
/// Most of a reported queue is gone by the next report, and all routers would flee from it at once.
const REPORTED_BACKLOG_SHARE: f64 = 0.3;
/// Until its first frame shows that a prefill has ended, some of it is taken to be left.
const LEAST_BACKLOG_SHARE: f64 = 0.1;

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

#[derive(Default)]
pub struct Workload {
    booked: Load,
    /// The booked requests that await their first frame.
    prefilling: i64,
    /// When the worker probably turned to the first of them.
    prefill_began: f64,
    of_others: Load,
    report_ends: f64,
}

impl Workload {
    pub fn load(&self, now: f64) -> Load {
        self.booked + self.of_others(now)
    }

    /// The queued tokens, less what a worker that prefills `rate` tokens a second has done of them.
    pub fn backlog(&self, rate: f64, now: f64) -> f64 {
        let queued = self.booked.queued_tokens as f64;
        let left = (queued - rate * (now - self.prefill_began)).max(LEAST_BACKLOG_SHARE * queued);
        left + REPORTED_BACKLOG_SHARE * self.of_others(now).queued_tokens as f64
    }

    pub fn is_idle(&self, now: f64) -> bool {
        !self.has_bookings() && now >= self.report_ends
    }

    pub fn has_bookings(&self) -> bool {
        self.booked.requests > 0
    }

    /// `change` is one request's: positive as it comes, and negative as it goes.
    pub fn book(&mut self, change: Load, now: f64) {
        if self.prefilling == 0 {
            self.prefill_began = now;
        }
        self.booked = self.booked + change;
        self.prefilling += change.queued_tokens.signum();
    }

    /// Returns the seconds that the prefill took.
    pub fn end_prefill(&mut self, queued_tokens: i64, now: f64) -> f64 {
        self.book(Load { queued_tokens: -queued_tokens, ..Load::default() }, now);
        now - std::mem::replace(&mut self.prefill_began, now)
    }

    /// Engines count requests and not tokens, so others' requests are taken to be like this router's.
    pub fn report(&mut self, running: u32, waiting: u32, traffic: &Traffic, now: f64) {
        let requests = (i64::from(running) + i64::from(waiting) - self.booked.requests).max(0);
        // If any wait, one more is being prefilled, which the engine counts as running.
        let prefilling = i64::from(waiting) + i64::from(waiting > 0);
        let queued = (prefilling - self.prefilling).clamp(0, requests);
        self.of_others = Load {
            requests,
            active_tokens: (requests as f64 * traffic.prompt_tokens.get()) as i64,
            queued_tokens: (queued as f64 * traffic.computed_tokens.get()) as i64,
        };
        self.report_ends = now + REPORT_SECS;
    }

    fn of_others(&self, now: f64) -> Load {
        if now < self.report_ends { self.of_others } else { Load::default() }
    }
}
