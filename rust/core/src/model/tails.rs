//! Hits that end inside a block.
//!
//! A Mamba hybrid has large blocks, but hashes its prompts in smaller *units*, and stores the last whole unit
//! of each. Such a tail hangs in the tree from the block before it, as a chain of units. It is found only if
//! events have described every unit from the start of its block.

use super::path::Path;
use super::resume::Lookup;
use super::view::{Sources, WorkerView};
use crate::tree::{Position, Tree};
use crate::types::event::Attention;
use crate::types::hash::ContentHash;

/// The units that the tree has beside a prompt's path.
pub struct Tails {
    /// In tokens.
    pub unit: usize,
    /// (whole blocks before them, the units in order), ascending.
    chains: Vec<(usize, Vec<Position>)>,
}

impl Tails {
    /// `units` are the prompt's content hashes in blocks of `unit` tokens.
    pub fn new(tree: &Tree, path: &Path, units: &[ContentHash], unit: usize, block_size: usize) -> Self {
        let per_block = block_size / unit;
        let chains = units.chunks(per_block).take(path.len() + 1).enumerate().map(|(blocks, units)| {
            (blocks, tree.existing(path.position(blocks), &units[..units.len().min(per_block - 1)]))
        });
        Self { unit, chains: chains.filter(|(_, chain)| !chain.is_empty()).collect() }
    }

    /// (end in tokens, position) of the units after at most `blocks` whole blocks, the farthest first.
    fn backwards(&self, blocks: usize, block_size: usize) -> impl Iterator<Item = (usize, Position)> {
        self.chains.iter().rev().skip_while(move |(before, _)| *before > blocks).flat_map(
            move |(before, chain)| {
                let units = chain.iter().enumerate().rev();
                units.map(move |(at, &position)| (before * block_size + (at + 1) * self.unit, position))
            },
        )
    }
}

impl WorkerView<'_> {
    /// The device's hit in tokens, of which it sees `horizon`. Full attention serves any position up to its
    /// farthest tail, so the hit ends at the last Mamba state before that.
    pub fn resume_with_tails(&self, lookup: &Lookup, tails: &Tails, horizon: usize) -> usize {
        let size = self.block_size();
        let blocks = self.walk(lookup, |_, _, _| {});
        let farthest = |group| {
            let inside = tails.backwards(blocks, size).take_while(|&(end, _)| end > blocks * size);
            let mut held =
                inside.filter(|&(end, at)| end <= horizon && self.holds_position(at, Sources::Device, group));
            held.next().map_or(blocks * size, |(end, _)| end)
        };
        let reach = self.groups().main().map(farthest).min().unwrap_or(blocks * size);
        let reach = reach.saturating_sub(if self.gives_back { tails.unit } else { 0 });
        let whole = self.boundary(lookup, reach / size) * size;
        self.last_tail(tails, Sources::Device, whole..reach, |attention| attention == Attention::State)
            .unwrap_or(whole)
    }

    /// The end of the farthest tail that the chosen groups all have, beyond `within.start` and up to its end.
    pub fn last_tail(
        &self,
        tails: &Tails,
        sources: Sources,
        within: std::ops::Range<usize>,
        chosen: impl Fn(Attention) -> bool,
    ) -> Option<usize> {
        let groups =
            || self.groups().followed().map(|(group, _)| group).filter(|group| chosen(group.attention));
        let size = self.block_size();
        let mut units = tails.backwards(within.end / size, size).take_while(|&(end, _)| end > within.start);
        units
            .find(|&(end, at)| {
                end <= within.end && groups().all(|group| self.holds_position(at, sources, group))
            })
            .map(|(end, _)| end)
    }
}
