//! Statistics of the queries, kept here because counting them in Python would cost more than answering.

use std::time::Duration;

use serde::Serialize;
use smallvec::SmallVec;

use super::Index;
use crate::error::Error;
use crate::types::matches::{Match, Matches};
use crate::types::query::{Prompt, Query};

const SECONDS: &[f64] =
    &[0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0];
const RATIOS: &[f64] = &[0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0];

/// Tells how long the request has taken so far.
pub type Stopwatch<'a> = &'a dyn Fn() -> Duration;

pub(super) struct Timing<'a> {
    stopwatch: Stopwatch<'a>,
    /// When each stage ended.
    laps: SmallVec<f64, 3>,
}

impl<'a> Timing<'a> {
    pub fn new(stopwatch: Stopwatch<'a>) -> Self {
        Self { stopwatch, laps: SmallVec::new() }
    }

    pub fn lap(&mut self) {
        self.laps.push((self.stopwatch)().as_secs_f64());
    }
}

#[derive(Clone, Serialize)]
struct Histogram {
    bounds: &'static [f64],
    counts: Vec<u64>,
    sum: f64,
}

impl Histogram {
    fn new(bounds: &'static [f64]) -> Self {
        Self { bounds, counts: vec![0; bounds.len() + 1], sum: 0.0 }
    }

    fn observe(&mut self, value: f64) {
        self.counts[self.bounds.partition_point(|&bound| bound < value)] += 1;
        self.sum += value;
    }
}

impl Default for Histogram {
    fn default() -> Self {
        Self::new(SECONDS)
    }
}

#[derive(Clone, Default, Serialize)]
struct Results {
    hit: u64,
    empty: u64,
    bad_request: u64,
    no_indexer: u64,
}

#[derive(Clone, Default, Serialize)]
struct Stages {
    hash: Histogram,
    r#match: Histogram,
    build: Histogram,
}

#[derive(Clone, Default, Serialize)]
struct Route {
    results: Results,
    duration: Histogram,
    stages: Stages,
}

#[derive(Clone, Default, Serialize)]
struct Routes {
    query: Route,
    query_by_hash: Route,
}

#[derive(Clone, Default, Serialize)]
struct ByTier {
    npu: u64,
    cpu: u64,
    disk: u64,
    any: u64,
}

impl ByTier {
    fn add(&mut self, [npu, cpu, disk, any]: [u64; 4]) {
        *self =
            Self { npu: self.npu + npu, cpu: self.cpu + cpu, disk: self.disk + disk, any: self.any + any };
    }
}

#[derive(Clone, Serialize)]
pub struct QueryStats {
    routes: Routes,
    answered: u64,
    query_tokens: u64,
    tier_hits: ByTier,
    hit_blocks: ByTier,
    hit_tokens: ByTier,
    coverage: Histogram,
}

impl Default for QueryStats {
    fn default() -> Self {
        let (routes, answered, query_tokens, tier_hits, hit_blocks, hit_tokens) = Default::default();
        Self {
            routes,
            answered,
            query_tokens,
            tier_hits,
            hit_blocks,
            hit_tokens,
            coverage: Histogram::new(RATIOS),
        }
    }
}

impl QueryStats {
    pub(super) fn record(
        &mut self,
        by_hash: bool,
        outcome: Result<(&Query, &Matches), &Error>,
        timing: &Timing,
    ) {
        let is_hit = outcome.is_ok_and(|(query, matches)| self.record_hits(query, matches));
        let Route { results, duration, stages } =
            if by_hash { &mut self.routes.query_by_hash } else { &mut self.routes.query };
        *match outcome {
            Ok(_) if is_hit => &mut results.hit,
            Ok(_) => &mut results.empty,
            Err(Error::UnknownModel { .. }) => &mut results.no_indexer,
            Err(_) => &mut results.bad_request,
        } += 1;
        duration.observe(timing.laps.last().copied().unwrap_or_default());
        if outcome.is_ok() {
            let mut start = 0.0;
            for (stage, &end) in
                [&mut stages.hash, &mut stages.r#match, &mut stages.build].into_iter().zip(&timing.laps)
            {
                stage.observe(end - std::mem::replace(&mut start, end));
            }
        }
    }

    /// Counts the best worker's match on each tier, misses included. Returns whether there is one.
    fn record_hits(&mut self, query: &Query, matches: &Matches) -> bool {
        let (mut blocks, mut best) = ([0; 4], &Match::default());
        for found in &matches.answers {
            let ends = [found.npu_end, found.cpu_end, found.disk_end, found.end()];
            blocks = std::array::from_fn(|tier| ends[tier].max(blocks[tier]));
            best = if found.matched_tokens > best.matched_tokens { found } else { best };
        }
        let per_block = best.matched_tokens / u64::from(best.end().max(1));
        let length = match query.prompt {
            Prompt::Tokens(tokens) => tokens.len() as u64,
            Prompt::Hashes(hashes) if query.in_tokens => {
                hashes.len() as u64 * per_block.max(query.block_size.into())
            }
            Prompt::Hashes(hashes) => hashes.len() as u64,
        };
        self.answered += 1;
        self.query_tokens += length;
        self.tier_hits.add(blocks.map(|blocks| (blocks > 0).into()));
        self.hit_blocks.add(blocks.map(u64::from));
        self.hit_tokens.add(blocks.map(|blocks| (u64::from(blocks) * per_block).min(best.matched_tokens)));
        self.coverage.observe(best.matched_tokens as f64 / length.max(1) as f64);
        best.matched_tokens > 0
    }
}

impl Index {
    pub fn query_stats(&self) -> QueryStats {
        self.stats.lock().clone()
    }
}
