//! How much of a prompt each worker can use.

use smallvec::SmallVec;

use super::groups::Group;
use super::path::{Path, PoolMasks, Segment};
use super::{ModelIndex, Worker};
use crate::bits;
use crate::ledger::Plane;
use crate::lower_tier::Audience;
use crate::tree::Owner;
use crate::types::event::{Attention, Tier};
use crate::types::hash::{ContentHash, Shape};
use crate::types::matches::{Match, Matches};
use crate::types::query::{Prompt, Query};

const EVERY_TIER: [Tier; 3] = [Tier::Npu, Tier::Cpu, Tier::Disk];

/// From a worker's blocks to the units of the answer.
#[derive(Clone, Copy)]
struct Scale {
    own_size: u64,
    unit: u64,
    /// What one unit adds to `matched_tokens`.
    worth: u64,
}

impl Scale {
    fn new(shape: Shape, query: &Query) -> Self {
        let own_size = u64::from(shape.block_size);
        let unit = match query.prompt {
            Prompt::Tokens(_) if query.block_size > 0 => query.block_size.into(),
            _ => own_size,
        };
        let counts_blocks = matches!(query.prompt, Prompt::Hashes(_)) && !query.in_tokens;
        Self { own_size, unit, worth: if counts_blocks { 1 } else { unit } }
    }

    fn on_device(self, end: usize) -> Match {
        let end = self.of(end);
        Match {
            matched_tokens: u64::from(end) * self.worth,
            npu_blocks: end,
            npu_end: end,
            ..Match::default()
        }
    }

    fn of(self, position: usize) -> u32 {
        if self.unit == self.own_size {
            position as u32
        } else {
            (position as u64 * self.own_size / self.unit) as u32
        }
    }
}

/// One worker's view of a path.
struct WorkerView<'a> {
    path: &'a Path<'a>,
    owner: Owner,
    worker: &'a Worker,
    planes: &'a [Plane],
    /// The worker's only group, for models that are not hybrid.
    sole: Option<u8>,
    /// Whether the worker has a CPU or disk tier of its own.
    offloads: bool,
    pools: SmallVec<&'a PoolMasks, 3>,
}

impl WorkerView<'_> {
    /// The blocks of a segment that the worker has on a tier, for a group; `unnamed` adds those of no named group.
    #[inline(always)]
    #[expect(clippy::inline_always, reason = "it is the inner loop of every walk")]
    fn held(&self, segment: &Segment, tier: Tier, group: u8, unnamed: bool) -> u64 {
        let mut mask = 0;
        let holds = if tier == Tier::Npu || self.offloads { segment.holds_from(self.owner) } else { &[] };
        for hold in holds.iter().take_while(|hold| hold.holder.owner() == self.owner) {
            let plane = &self.planes[hold.holder.plane()];
            let is_of_group = || {
                plane
                    .kind
                    .location()
                    .and_then(|location| location.group)
                    .map_or(unnamed, |named| named == group)
            };
            if plane.shown == Some(tier) && is_of_group() {
                mask |= hold.mask;
            }
        }
        if tier != Tier::Npu {
            for masks in self.pools.iter().filter_map(|pool| pool.get(segment.number)) {
                mask |= masks[usize::from(tier == Tier::Disk)];
            }
        }
        mask
    }

    fn held_for(&self, segment: &Segment, tiers: &[Tier], group: &Group) -> u64 {
        let unnamed = group.attention == Attention::Full || self.worker.options.restores_all_groups;
        tiers.iter().fold(0, |mask, &tier| mask | self.held(segment, tier, group.index, unnamed))
    }

    /// How far full attention goes on from `from` on one tier.
    #[inline]
    fn extent(&self, from: usize, tier: Tier) -> usize {
        if let Some(group) = self.sole {
            return self.path.extent(from, |segment| self.held(segment, tier, group, true));
        }
        let groups =
            || self.worker.groups.followed().filter(|&(_, stride)| stride == 1).map(|(group, _)| group);
        let mut full = groups().filter(|group| group.attention == Attention::Full).peekable();
        if full.peek().is_some() {
            full.map(|group| self.path.extent(from, |segment| self.held_for(segment, &[tier], group)))
                .min()
                .unwrap_or(from)
        } else if tier == Tier::Npu {
            self.path.len()
        } else {
            self.path.extent(from, |segment| {
                groups().fold(0, |mask, group| mask | self.held_for(segment, &[tier], group))
            })
        }
    }

    /// The largest boundary from `floor` to `end` at which every group has what it needs on these tiers.
    #[inline]
    fn boundary(&self, floor: usize, mut end: usize, tiers: &[Tier]) -> usize {
        while self.sole.is_none() && end > floor {
            let lowered = self
                .worker
                .groups
                .followed()
                .fold(end, |end, (group, stride)| self.served(end, group, stride, tiers));
            if lowered == end {
                break;
            }
            end = lowered;
        }
        end.max(floor)
    }

    /// `end` if the group can serve it, else a lower boundary with none that it can serve in between.
    fn served(&self, end: usize, group: &Group, stride: usize, tiers: &[Tier]) -> usize {
        let needed = match group.attention {
            Attention::Full if stride == 1 => return end,
            Attention::Full => usize::MAX,
            Attention::Window(tokens) => (tokens as usize)
                .saturating_sub(1)
                .div_ceil(stride * self.worker.groups.shape.block_size as usize),
            Attention::State => 1,
            Attention::Unused => 0,
        };
        if needed == 0 {
            return end - end % stride;
        }
        let held = |segment: &Segment| self.held_for(segment, tiers, group);
        let end = self
            .path
            .last(0..end, |segment| held(segment) & bits::strided(segment.start, stride))
            .map_or(0, |last| last + 1);
        let window = end.saturating_sub(needed.saturating_mul(stride))..end;
        self.path
            .last(window, |segment| !held(segment) & bits::strided(segment.start, stride))
            .map_or(end, |hole| hole + 1 - stride)
    }

    /// Walks on from `from` through CPU and disk in turn, reports each stretch, and returns the end.
    fn walk(&self, from: usize, limit: usize, mut stretch: impl FnMut(Tier, usize, usize)) -> usize {
        let mut at = from;
        for (turn, tier) in [Tier::Cpu, Tier::Disk].into_iter().cycle().enumerate() {
            let end = self.extent(at, tier).min(limit);
            if end > at {
                stretch(tier, at, end);
                at = end;
            } else if turn > 0 {
                break;
            }
        }
        at
    }

    fn usable_end(&self, npu_end: usize) -> usize {
        self.boundary(npu_end, self.walk(npu_end, usize::MAX, |_, _, _| {}), &EVERY_TIER)
    }

    fn add_lower_tiers(&self, found: &mut Match, npu_end: usize, scale: Scale, count_segments: bool) {
        let limit = if self.sole.is_some() { usize::MAX } else { self.usable_end(npu_end) };
        let (mut steps, mut ends) = ([0; 2], [0; 2]);
        let end = self.walk(npu_end, limit, |tier, from, to| {
            steps[usize::from(tier == Tier::Disk)] += scale.of(to) - scale.of(from);
            ends[usize::from(tier == Tier::Disk)] = scale.of(to);
        });
        for (at, tier) in [Tier::Cpu, Tier::Disk].into_iter().enumerate() {
            // A walk that was all on this tier and began at block 0 need not be made again.
            let from_start =
                if steps[at] == scale.of(end) { steps[at] } else { scale.of(self.extent(0, tier).min(end)) };
            ends[at] = ends[at].max(from_start);
            if count_segments {
                steps[at] = steps[at].max(from_start);
            }
        }
        found.matched_tokens = u64::from(scale.of(end)) * scale.worth;
        [found.cpu_blocks, found.disk_blocks] = steps;
        [found.cpu_end, found.disk_end] = ends;
    }
}

impl ModelIndex {
    /// Answers a query whose prompt has been hashed for each of the workers' shapes.
    pub fn find<'a>(
        &self,
        query: &Query,
        paths: impl Iterator<Item = (Shape, &'a [ContentHash])>,
    ) -> Matches {
        let worker_order = self.worker_order();
        let mut matches = Matches::new(worker_order.worker_list.clone());
        for (shape, contents) in paths {
            let path = Path::new(self, contents);
            let Some(number) =
                worker_order.shapes.iter().position(|&other| other == shape).filter(|_| path.len() > 0)
            else {
                continue;
            };
            let scale = Scale::new(shape, query);
            let device_ends = path.device_ends(&self.ledger, self.workers.bound());
            let seats = worker_order.seats.iter().enumerate().filter(|(_, seat)| seat.1 as usize == number);
            let seats = seats.map(|(seat, (owner, _))| (seat, owner.index()));
            if self.has_lower_tier || worker_order.any_hybrid {
                let mut answers = vec![Match::default(); self.workers.bound()];
                for (owner, worker) in self.workers.iter().filter(|(_, worker)| worker.groups.shape == shape)
                {
                    answers[owner.index()] =
                        self.answer(&path, owner, worker, device_ends[owner.index()] as usize, scale);
                }
                matches.fill(seats.map(|(seat, owner)| (seat, &answers[owner])), Match::clone);
            } else {
                let ends = seats.map(|(seat, owner)| (seat, device_ends[owner] as usize));
                matches.fill(ends, |end| scale.on_device(end));
            }
        }
        matches
    }

    #[inline]
    fn answer(&self, path: &Path, owner: Owner, worker: &Worker, device_end: usize, scale: Scale) -> Match {
        let (planes, sole) = (&self.ledger.account(owner).planes, worker.groups.sole());
        let offloads = planes.iter().any(|plane| plane.shown.is_some_and(|tier| tier != Tier::Npu));
        let mut view = WorkerView { path, owner, worker, planes, sole, offloads, pools: SmallVec::new() };
        let npu_end = match sole {
            Some(_) => device_end,
            None if worker.groups.is_plausible() => view.boundary(0, view.extent(0, Tier::Npu), &[Tier::Npu]),
            None => return Match::default(),
        };
        let mut found = scale.on_device(npu_end);
        view.pools.extend(worker.audiences().filter_map(|audience| path.pool(audience)));
        if offloads || !view.pools.is_empty() {
            view.add_lower_tiers(&mut found, npu_end, scale, self.config.count_segments);
        }
        if let Some(shared) = path.pool(Audience::Shared) {
            view.pools.push(shared);
            let end = scale.of(view.usable_end(npu_end));
            found.shared_end = if u64::from(end) * scale.worth > found.matched_tokens { end } else { 0 };
        }
        found
    }
}
