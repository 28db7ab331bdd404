//! The shape of the tree: following, growing and pruning runs.

use smallvec::SmallVec;

use super::ids::RUN_BLOCKS;
use super::table::Key;
use super::{Hold, Position, RunId, Tree, common_prefix, extend, truncate};
use crate::bits;
use crate::prefetch::prefetch;
use crate::types::hash::ContentHash;

const NO_RUN: RunId = RunId::MAX;
/// When a child goes, this many siblings are read to learn whether its offset is still a fork. With more
/// siblings the offset stays marked, which costs a lookup and no wrong answer.
const SIBLINGS_READ: usize = 16;

#[derive(Default)]
pub(super) struct Run {
    pub contents: Vec<ContentHash>,
    /// In order of holder.
    pub holds: SmallVec<Hold, 1>,
    /// The offsets that a child leaves from. It may have more bits than that; see `SIBLINGS_READ`.
    pub forks: u64,
    pub parent: Position,
    /// How many blocks come before the first.
    pub depth: u32,
    first_child: RunId,
    next_sibling: RunId,
    previous_sibling: RunId,
}

/// The leading blocks of a run that lie on a path.
#[derive(Clone, Copy)]
pub struct Segment {
    pub run: RunId,
    pub len: usize,
}

/// Consecutive blocks of one run.
pub(super) struct Stretch {
    pub start: Position,
    pub len: usize,
}

impl Stretch {
    pub fn last(&self) -> Position {
        Position::new(self.start.run(), self.start.offset() + self.len - 1)
    }
}

impl Tree {
    /// The runs that the longest known prefix of `contents` passes through.
    pub fn descend<'a>(&'a self, contents: &'a [ContentHash]) -> impl Iterator<Item = Segment> {
        self.stretches(Position::ROOT, contents)
            .map(|found| Segment { run: found.start.run(), len: found.len })
    }

    /// The positions of the leading `contents` that exist after `parent`.
    pub fn existing(&self, parent: Position, contents: &[ContentHash]) -> Vec<Position> {
        let each =
            |Stretch { start, len }| (0..len).map(move |n| Position::new(start.run(), start.offset() + n));
        self.stretches(parent, contents).flat_map(each).collect()
    }

    /// The runs from a block, which is included, up to the root.
    pub fn ascend(&self, mut from: Position) -> impl Iterator<Item = Segment> {
        std::iter::from_fn(move || {
            let segment =
                (from != Position::ROOT).then(|| Segment { run: from.run(), len: from.offset() + 1 })?;
            from = self.runs[segment.run].parent;
            Some(segment)
        })
    }

    /// Each child run, with the offset that it leaves from.
    pub fn children(&self, run: RunId) -> impl Iterator<Item = (RunId, usize)> {
        let link = |child| (child != NO_RUN).then_some(child);
        std::iter::successors(link(self.runs[run].first_child), move |&child| {
            link(self.runs[child].next_sibling)
        })
        .map(|child| (child, self.runs[child].parent.offset()))
    }

    pub fn content(&self, at: Position) -> ContentHash {
        self.runs[at.run()].contents[at.offset()]
    }

    /// The block before this one.
    pub fn parent(&self, of: Position) -> Position {
        match of.offset() {
            0 => self.runs[of.run()].parent,
            offset => Position::new(of.run(), offset - 1),
        }
    }

    /// The block that a run leaves from.
    pub fn above(&self, run: RunId) -> Position {
        self.runs[run].parent
    }

    pub fn depth(&self, run: RunId) -> usize {
        self.runs[run].depth as usize
    }

    /// Every run is below this number. An unused number reads as a run without holds.
    pub fn run_bound(&self) -> RunId {
        self.runs.bound()
    }

    fn stretches<'a>(
        &'a self,
        mut after: Position,
        mut rest: &'a [ContentHash],
    ) -> impl Iterator<Item = Stretch> {
        std::iter::from_fn(move || {
            let found = self.follow(after, rest)?;
            (after, rest) = (found.last(), &rest[found.len..]);
            Some(found)
        })
    }

    /// As many of `contents` as follow `after` within one run, if any does.
    pub(super) fn follow(&self, after: Position, contents: &[ContentHash]) -> Option<Stretch> {
        let first = *contents.first()?;
        let mut only_child = None;
        if after != Position::ROOT {
            let run = &self.runs[after.run()];
            let len = common_prefix(&run.contents[after.offset() + 1..], contents);
            if len > 0 {
                return Some(Stretch { start: Position::new(after.run(), after.offset() + 1), len });
            }
            if !bits::has(run.forks, after.offset()) {
                return None;
            }
            // Most runs have one child, which spares the table.
            only_child = Some(run.first_child).filter(|&child| self.runs[child].next_sibling == NO_RUN);
        }
        let is_it = |child| self.runs[child].parent == after && self.runs[child].contents[0] == first;
        let child = match only_child {
            Some(only) => Some(only).filter(|&only| is_it(only)),
            None => self.branches.find(Key::new(first.0, after.0), is_it),
        }?;
        let run = &self.runs[child];
        prefetch(&run.contents[..]);
        prefetch(&run.holds[..run.holds.len().min(1)]);
        if run.first_child != NO_RUN {
            prefetch(&self.runs[run.first_child]);
        }
        Some(Stretch {
            start: Position::new(child, 0),
            len: common_prefix(&self.runs[child].contents, contents),
        })
    }

    /// Adds as many of `contents` after `after` as fit one run. The first must be new there.
    pub(super) fn grow(&mut self, after: Position, contents: &[ContentHash]) -> Stretch {
        debug_assert!(self.follow(after, contents).is_none(), "the first block is new there");
        if after != Position::ROOT {
            let run = &mut self.runs[after.run()];
            let end = run.contents.len();
            if after.offset() + 1 == end && end < RUN_BLOCKS {
                let len = contents.len().min(RUN_BLOCKS - end);
                extend(&mut run.contents, &contents[..len]);
                return Stretch { start: Position::new(after.run(), end), len };
            }
        }
        let len = contents.len().min(RUN_BLOCKS);
        Stretch { start: Position::new(self.branch(after, &contents[..len]), 0), len }
    }

    pub(super) fn branch(&mut self, parent: Position, contents: &[ContentHash]) -> RunId {
        let mut run = Run {
            parent,
            first_child: NO_RUN,
            next_sibling: NO_RUN,
            previous_sibling: NO_RUN,
            ..Run::default()
        };
        extend(&mut run.contents, contents);
        let id = self.runs.add(run);
        self.branches.insert(Key::new(contents[0].0, parent.0), id, |_| false);
        if parent != Position::ROOT {
            let above = &mut self.runs[parent.run()];
            above.forks |= 1 << parent.offset();
            let depth = above.depth + parent.offset() as u32 + 1;
            let sibling = std::mem::replace(&mut above.first_child, id);
            (self.runs[id].depth, self.runs[id].next_sibling) = (depth, sibling);
            if sibling != NO_RUN {
                self.runs[sibling].previous_sibling = id;
            }
        }
        id
    }

    /// Cuts off the tail that nothing needs, and goes on upwards while whole runs go.
    pub(super) fn prune(&mut self, mut id: RunId) {
        loop {
            let run = &mut self.runs[id];
            let last = run.contents.len() - 1;
            let mut needed = run.forks;
            for hold in &run.holds {
                if bits::has(needed, last) {
                    return;
                }
                needed |= hold.mask;
            }
            if needed != 0 {
                return truncate(&mut run.contents, bits::end(needed));
            }
            let run = self.runs.remove(id);
            debug_assert!(run.holds.is_empty() && run.first_child == NO_RUN, "only an unused run goes");
            self.branches.remove(Key::new(run.contents[0].0, run.parent.0), id);
            if run.parent == Position::ROOT {
                return;
            }
            self.unlink(&run);
            id = run.parent.run();
        }
    }

    fn unlink(&mut self, run: &Run) {
        let parent = run.parent.run();
        match run.previous_sibling {
            NO_RUN => self.runs[parent].first_child = run.next_sibling,
            previous => self.runs[previous].next_sibling = run.next_sibling,
        }
        if run.next_sibling != NO_RUN {
            self.runs[run.next_sibling].previous_sibling = run.previous_sibling;
        }
        let mut forks = 0;
        for (read, (_, offset)) in self.children(parent).enumerate() {
            if offset == run.parent.offset() || read == SIBLINGS_READ {
                return;
            }
            forks |= 1 << offset;
        }
        self.runs[parent].forks = forks;
    }
}
