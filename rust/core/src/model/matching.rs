//! A query's answer: which lookups each worker's engine would make, and how their best is reported.

use super::path::Path;
use super::resume::Lookup;
use super::tails::Tails;
use super::view::{Sources, WorkerView};
use super::{ModelIndex, Worker};
use crate::lower_tier::{Audience, Ending};
use crate::tree::Owner;
use crate::types::event::Tier;
use crate::types::hash::{ContentHash, Shape};
use crate::types::matches::{Match, Matches};
use crate::types::query::{Prompt, Query};

/// A query as it stands to the workers of one shape.
#[derive(Clone, Copy)]
struct Question {
    block_size: usize,
    /// The prompt's whole blocks.
    blocks: usize,
    /// The most that an engine takes from its device, in tokens and in whole blocks.
    reusable_tokens: usize,
    reusable_blocks: usize,
    /// Tokens in the blocks that the answer counts.
    unit: usize,
    /// Whether `matched_tokens` is rounded down to those blocks, and whether it counts them and not tokens.
    rounds: bool,
    counts_blocks: bool,
}

/// Where a lookup lets the engine resume.
#[derive(Clone, Copy)]
struct Hit {
    lookup: Lookup,
    /// The tokens that are loaded, and those that the engine then counts as cached.
    loaded: usize,
    counted: usize,
    /// How far full attention reaches, in blocks, and the steps that led there.
    reach: usize,
    steps: Steps,
}

/// On CPU and on disk, in the answer's blocks: how many steps beyond the device, and where the last ends.
#[derive(Clone, Copy, Default)]
struct Steps {
    counts: [u32; 2],
    ends: [u32; 2],
}

impl Question {
    fn new(shape: Shape, query: &Query, blocks: usize) -> Self {
        let (block_size, reusable_tokens) = (shape.block_size as usize, query.reusable_tokens(shape));
        let by_hash = matches!(query.prompt, Prompt::Hashes(_));
        let rounds = !by_hash && query.block_size > 0;
        Self {
            block_size,
            blocks,
            reusable_tokens,
            reusable_blocks: blocks.min(reusable_tokens / block_size),
            unit: if rounds { query.block_size as usize } else { block_size },
            rounds,
            counts_blocks: by_hash && !query.in_tokens,
        }
    }

    #[inline]
    fn in_units(&self, tokens: usize) -> u32 {
        // Block sizes are nearly always powers of two, and a division for each worker would show.
        (if self.unit.is_power_of_two() { tokens >> self.unit.trailing_zeros() } else { tokens / self.unit })
            as u32
    }

    #[inline]
    fn matched(&self, loaded: usize, counted: usize) -> u64 {
        (match self.in_units(loaded) as usize {
            units if self.counts_blocks => units,
            units if self.rounds => counted.min(units * self.unit),
            _ => counted,
        }) as u64
    }

    #[inline]
    fn on_device(&self, tokens: usize) -> Match {
        let end = self.in_units(tokens);
        Match {
            matched_tokens: self.matched(tokens, tokens),
            npu_blocks: end,
            npu_end: end,
            ..Match::default()
        }
    }
}

impl Steps {
    /// Adds a stretch that is given in tokens.
    #[inline]
    fn add(&mut self, question: &Question, tier: Tier, from: usize, to: usize) {
        if to > from {
            let at = usize::from(tier == Tier::Disk);
            self.ends[at] = question.in_units(to);
            self.counts[at] += self.ends[at] - question.in_units(from);
        }
    }
}

/// One worker's answer in the making.
struct Answer<'a> {
    view: WorkerView<'a>,
    question: &'a Question,
    tails: Option<&'a Tails>,
    /// The device's hit, in tokens and in whole blocks.
    device_tokens: usize,
    device_blocks: usize,
}

impl Answer<'_> {
    /// `held` is how far the device has the path, which is all that a model of one group needs.
    #[inline]
    fn look_on_device(&mut self, held: usize) {
        let Self { view, question, .. } = self;
        // On a hybrid, vLLM 0.32 gives back a block of the whole prompt, and so may read the last token.
        let reads_all = view.gives_back && view.sole.is_none() && !view.worker.habits.sends_arrays;
        let horizon = if reads_all { question.blocks } else { question.reusable_blocks };
        let lookup = Lookup::new(Sources::Device, 0, horizon);
        if let Some(tails) = self.tails {
            let horizon = if reads_all { usize::MAX } else { question.reusable_tokens };
            self.device_tokens = view.resume_with_tails(&lookup, tails, horizon);
            self.device_blocks = self.device_tokens / question.block_size;
        } else {
            self.device_blocks = if view.sole.is_some() {
                view.resume_within(&lookup, held.min(horizon))
            } else {
                view.resume(&lookup)
            };
            self.device_tokens = self.device_blocks * question.block_size;
        }
    }

    #[inline]
    fn look(&self, lookup: Lookup) -> Hit {
        let (reach, steps) = self.steps(&lookup);
        let loaded = self.view.resume_within(&lookup, reach) * self.question.block_size;
        Hit { lookup, loaded, counted: loaded, reach, steps }
    }

    #[inline]
    fn steps(&self, lookup: &Lookup) -> (usize, Steps) {
        let (mut steps, size) = (Steps::default(), self.question.block_size);
        let reach = self.view.walk(lookup, |tier, from, to| {
            steps.add(self.question, tier, (from * size).max(self.device_tokens), to * size);
        });
        (reach, steps)
    }

    /// The lookup of the engine's own connector; none while its chunk size is in doubt.
    #[inline]
    fn look_in_own_tiers(&self) -> Option<Hit> {
        let (question, groups, tiers) = (self.question, self.view.groups(), &self.view.worker.own_tiers);
        let ending = match tiers.ending {
            _ if groups.has_state() => Ending::LeavesLastBlock,
            Ending::Whole if groups.has_window() => Ending::LeavesLastToken,
            ending => ending,
        };
        let horizon =
            if ending == Ending::LeavesLastBlock { question.reusable_blocks } else { question.blocks };
        let mut lookup = Lookup { chunk: tiers.chunk()?, ..Lookup::new(Sources::Own, 0, horizon) };
        lookup.window_slack = tiers.window_slack();
        let is_foreign = tiers.foreign_chunk > 0;
        lookup.start = if is_foreign { 0 } else { lookup.aligned(self.device_blocks) };
        let mut hit = self.look(lookup);
        if ending != Ending::Whole {
            hit.counted = hit.loaded.min(question.reusable_tokens);
        }
        if !is_foreign {
            self.require_gain(&mut hit);
        }
        if let Some(tails) = self.tails.filter(|_| lookup.chunk == 1 && !self.view.gives_back) {
            let within = hit.loaded.max(self.device_tokens)
                ..question.reusable_tokens.min((hit.reach + 1) * question.block_size - 1);
            if let Some(end) = self.view.last_tail(tails, Sources::Own, within, |_| true) {
                (hit.loaded, hit.counted) = (end, end);
            }
        }
        Some(hit)
    }

    /// vLLM's connector loads nothing unless that gains a whole chunk of every group.
    #[inline]
    fn require_gain(&self, hit: &mut Hit) {
        let (groups, size) = (self.view.groups(), self.question.block_size);
        let stride =
            if self.view.sole.is_some() { None } else { groups.followed().map(|(_, stride)| stride).max() };
        let step = stride.unwrap_or(1) * size;
        let end = if groups.has_window() { hit.counted } else { hit.loaded };
        match end.checked_sub(hit.lookup.chunk * step).filter(|&start| start >= self.device_blocks * size) {
            None => (hit.loaded, hit.counted) = (0, 0),
            // If the device has more than we know, its hit may lie inside the last chunk, and then it stands.
            Some(start) if self.view.worker.habits.may_hold_more() => {
                hit.loaded = hit.loaded.min(start - start % step + step);
                hit.counted = hit.counted.min(hit.loaded);
            }
            Some(_) => {}
        }
    }

    /// Pool blocks and single blocks of the engine's own tiers continue each other.
    #[inline]
    fn look_in_pools(&self, offloads: bool) -> Hit {
        let tiers = &self.view.worker.own_tiers;
        let from_start = self.view.pools.iter().any(|pool| pool.from_start);
        let joins = offloads && !from_start && tiers.chunk() == Some(1);
        let sources = if joins { Sources::OwnAndPools } else { Sources::Pools };
        let start = if from_start { 0 } else { self.device_blocks };
        let lookup = Lookup::new(sources, start, self.question.reusable_blocks);
        self.look(if joins { Lookup { window_slack: tiers.window_slack(), ..lookup } } else { lookup })
    }

    #[inline]
    fn add_lower_tiers(&self, found: &mut Match, hits: [Option<Hit>; 2], count_segments: bool) {
        let (question, size) = (self.question, self.question.block_size);
        let best = hits.iter().flatten().max_by_key(|hit| hit.counted);
        let (mut steps, mut end) = (Steps::default(), self.device_tokens);
        if let Some(hit) = best.filter(|hit| hit.counted > self.device_tokens) {
            (steps, end) = (hit.steps, hit.loaded);
            if hit.reach * size != end {
                let horizon = (end / size).max(hit.lookup.start);
                steps = self.steps(&Lookup { horizon, ..hit.lookup }).1;
                steps.add(question, Tier::Cpu, (horizon * size).max(self.device_tokens), end);
            }
            found.matched_tokens = question.matched(end, hit.counted);
        }
        for (at, tier) in [Tier::Cpu, Tier::Disk].into_iter().enumerate() {
            // Steps that were all on this tier and began at block 0 need not be made again.
            let from_start = if steps.counts[at] == question.in_units(end) {
                steps.counts[at]
            } else {
                let extents = hits
                    .iter()
                    .flatten()
                    .map(|hit| self.view.extent(&Lookup { horizon: question.blocks, ..hit.lookup }, 0, tier));
                question.in_units((extents.max().unwrap_or(0) * size).min(end))
            };
            steps.ends[at] = steps.ends[at].max(from_start);
            if count_segments {
                steps.counts[at] = steps.counts[at].max(from_start);
            }
        }
        [found.cpu_blocks, found.disk_blocks] = steps.counts;
        [found.cpu_end, found.disk_end] = steps.ends;
    }
}

impl ModelIndex {
    /// Answers a query whose prompt has been hashed for each of [`Self::shapes`].
    pub fn find(&self, query: &Query, hashed: &[(Shape, &[ContentHash])]) -> Matches {
        let order = self.worker_order();
        let contents_for = |shape| Some(hashed.iter().find(|(other, _)| *other == shape)?.1);
        let mut matches = Matches::new(order.worker_list.clone());
        for (number, &shape) in order.shapes.iter().enumerate() {
            let Some(contents) = contents_for(shape) else { continue };
            let path = Path::new(self, contents);
            if path.len() == 0 && order.tail_shapes.is_empty() {
                continue;
            }
            let question = Question::new(shape, query, contents.len());
            let mut device_ends = path.device_ends(&self.ledger, self.workers.bound());
            let seats = order.seats.iter().enumerate().filter(|(_, seat)| seat.1 as usize == number);
            let seats = seats.map(|(seat, (owner, _))| (seat, owner.index()));
            if self.has_lower_tier || order.any_hybrid {
                let tails_of = |&unit: &Shape| {
                    let fits =
                        shape.block_size.is_multiple_of(unit.block_size) && unit.overlap() == shape.overlap();
                    let units =
                        contents_for(unit).filter(|_| fits && matches!(query.prompt, Prompt::Tokens(_)))?;
                    Some(Tails::new(
                        self.ledger.tree(),
                        &path,
                        units,
                        unit.block_size as usize,
                        question.block_size,
                    ))
                };
                let tails: Vec<_> = order.tail_shapes.iter().filter_map(tails_of).collect();
                let mut answers = vec![Match::default(); self.workers.bound()];
                for (owner, worker) in self.workers.iter().filter(|(_, worker)| worker.groups.shape == shape)
                {
                    let held = device_ends[owner.index()] as usize;
                    answers[owner.index()] = self.answer((&path, &tails), (owner, worker), held, &question);
                }
                matches.fill(seats.map(|(seat, owner)| (seat, &answers[owner])), Match::clone);
            } else {
                // With one group and no lower tier, the whole rule is a minimum.
                let limit = question.reusable_blocks as u32;
                for owner in &order.older_drafters {
                    device_ends[owner.index()] = device_ends[owner.index()].min(limit).saturating_sub(1);
                }
                let ends = seats.map(|(seat, owner)| (seat, device_ends[owner]));
                matches.fill(ends, |end| question.on_device(end.min(limit) as usize * question.block_size));
            }
        }
        matches
    }

    #[inline]
    fn answer(
        &self,
        (path, tails): (&Path, &[Tails]),
        (owner, worker): (Owner, &Worker),
        held: usize,
        question: &Question,
    ) -> Match {
        let view = WorkerView::new(self, path, owner, worker);
        if view.sole.is_none() && !worker.groups.can_answer() {
            return Match::default();
        }
        let tails = tails.iter().find(|tails| worker.groups.tail_size() == Some(tails.unit as u32));
        let mut answer = Answer { view, question, tails, device_tokens: 0, device_blocks: 0 };
        answer.look_on_device(held);
        let mut found = question.on_device(answer.device_tokens);
        // A new worker of a hybrid model needs more than attention blocks, and has not yet shown what.
        let uses_pools = path.has_pools() && (self.sparse_groups.is_empty() || !worker.groups.is_unknown());
        if uses_pools {
            answer.view.pools.extend(worker.audiences().filter_map(|audience| path.pool(audience)));
        }
        let offloads = answer.view.offloads();
        if offloads || !answer.view.pools.is_empty() {
            let own = if offloads { answer.look_in_own_tiers() } else { None };
            let pooled = (!answer.view.pools.is_empty()).then(|| answer.look_in_pools(offloads));
            answer.add_lower_tiers(&mut found, [own, pooled], self.config.count_segments);
        }
        if uses_pools && let Some(shared) = path.pool(Audience::Shared) {
            answer.view.pools.push(shared);
            answer.view.with_shared = true;
            let end = answer.look_in_pools(offloads).loaded;
            let goes_further =
                question.in_units(end) > found.end() && question.matched(end, end) > found.matched_tokens;
            found.shared_end = if goes_further { question.in_units(end) } else { 0 };
        }
        debug_assert!(
            found.end() <= question.in_units((path.len() + 1) * question.block_size),
            "a match leaves its path"
        );
        found
    }
}
