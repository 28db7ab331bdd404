//! A worker's cache groups and block size, as its device stores reveal them.
//!
//! The index knows a worker in the blocks of its full attention. Another group's blocks may be *coarser* or
//! *finer*. A group may also store a *tail*: the end of a prompt, inside a block that is not full yet.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::types::event::{Attention, Skip, Store};
use crate::types::hash::Shape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub index: u8,
    pub attention: Attention,
    /// The largest that it has stored; zero until an event says.
    pub block_size: u32,
}

/// Stands for the groups of a worker whose device has stored nothing yet.
const ONLY_GROUP: Group = Group { index: 0, attention: Attention::Full, block_size: 0 };

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Groups {
    registered_size: u32,
    /// The blocks in which the index knows this worker.
    pub shape: Shape,
    seen: SmallVec<Group, 2>,
    /// The size of stores that were smaller than their group's blocks; zero if there were none.
    #[serde(default)]
    tail_size: u32,
}

/// How the blocks of a store find their place in the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placing {
    /// After their parent, by their tokens.
    ByContent,
    /// Where another event has put the same engine hash.
    ByHash,
    /// By content too, but they lie inside a block, so no whole block follows them.
    Tail,
    /// Each hash stands for so many of the index's blocks.
    Chunk(usize),
}

impl Group {
    pub fn is_window(&self) -> bool {
        matches!(self.attention, Attention::Window(_))
    }
}

impl Groups {
    pub fn new(registered_size: u32) -> Self {
        Self { registered_size, shape: Shape::plain(registered_size), seen: SmallVec::new(), tail_size: 0 }
    }

    /// As registered: a restarted engine may be configured differently.
    pub fn unlearned(&self) -> Self {
        Self::new(self.registered_size)
    }

    pub fn is_sound(&self) -> bool {
        self.registered_size > 0 && self.shape.block_size > 0
    }

    /// Whether the device has stored nothing yet.
    pub fn is_unknown(&self) -> bool {
        self.seen.is_empty()
    }

    pub fn find(&self, index: u8) -> Option<&Group> {
        self.all().iter().find(|group| group.index == index)
    }

    fn all(&self) -> &[Group] {
        if self.seen.is_empty() { &[ONLY_GROUP] } else { &self.seen }
    }

    /// The group of a device event that names none.
    pub fn lead(&self) -> u8 {
        self.seen.iter().find(|group| group.attention == Attention::Full).map_or(0, |group| group.index)
    }

    /// How many of the index's blocks lie between two positions at which the group can resume.
    pub fn stride(&self, group: &Group) -> Result<usize, Skip> {
        let own = self.shape.block_size;
        match group.block_size {
            _ if group.attention == Attention::Unused => Err(Skip::UnusedGroup),
            size if size == 0 || size == own => Ok(1),
            size if size.is_multiple_of(own) => Ok((size / own) as usize),
            size if own.is_multiple_of(size) && group.attention != Attention::Full => Ok(1),
            _ => Err(Skip::FinerGroup),
        }
    }

    /// The groups that have a say in prefix hits, with their strides.
    pub fn followed(&self) -> impl Iterator<Item = (&Group, usize)> {
        self.all().iter().filter_map(|group| Some((group, self.stride(group).ok()?)))
    }

    /// The full-attention groups whose blocks are the index's.
    pub fn main(&self) -> impl Iterator<Item = &Group> {
        self.all().iter().filter(|group| {
            group.attention == Attention::Full
                && (group.block_size == self.shape.block_size || group.block_size == 0)
        })
    }

    pub fn is_main(&self, index: Option<u8>) -> bool {
        self.main().any(|group| index.is_none_or(|index| index == group.index))
    }

    /// The number of the only group, if there is just one and it is of full attention.
    pub fn sole(&self) -> Option<u8> {
        match self.all() {
            [Group { index, attention: Attention::Full, .. }] => Some(*index),
            _ => None,
        }
    }

    pub fn has_state(&self) -> bool {
        self.seen.iter().any(|group| group.attention == Attention::State)
    }

    pub fn has_window(&self) -> bool {
        self.seen.iter().any(Group::is_window)
    }

    pub fn is_finer(&self, group: &Group) -> bool {
        (1..self.shape.block_size).contains(&group.block_size)
    }

    pub fn has_finer_window(&self) -> bool {
        self.seen.iter().any(|group| group.is_window() && self.is_finer(group))
    }

    /// The step in which hits end inside a block, if they do. vLLM allows that only for Mamba hybrids.
    pub fn tail_size(&self) -> Option<u32> {
        let allows = |group: &Group| match group.attention {
            Attention::Full => group.block_size == self.shape.block_size,
            Attention::State => group.block_size > self.tail_size,
            Attention::Window(_) => false,
            Attention::Unused => true,
        };
        let divides = self.tail_size > 0 && self.shape.block_size.is_multiple_of(self.tail_size);
        (divides && self.has_state() && self.seen.iter().all(allows)).then_some(self.tail_size)
    }

    /// Whether some group's blocks do not line up with the index's, so that its needs cannot be checked.
    pub fn has_odd_group(&self) -> bool {
        self.seen.iter().any(|group| self.stride(group) == Err(Skip::FinerGroup))
    }

    /// Groups are numbered from zero, so without full attention and without group 0 one is still unseen.
    pub fn can_answer(&self) -> bool {
        let is_first = |group: &Group| group.attention == Attention::Full || group.index == 0;
        !self.has_odd_group() && self.followed().any(|(group, _)| is_first(group))
    }

    pub fn placing(&self, store: &Store, group: Option<u8>) -> Result<Placing, Skip> {
        let group = group.and_then(|index| self.find(index));
        let stride = group.map_or(Ok(1), |group| self.stride(group))?;
        let (size, own) = (store.block_size, self.shape.block_size);
        if store.contents.is_empty() {
            return Ok(Placing::ByHash);
        }
        let is_hashed_alike = (store.eagle, store.lookahead) == (self.shape.eagle, self.shape.lookahead);
        if size == 0 || size == own {
            return Ok(if stride == 1 && is_hashed_alike { Placing::ByContent } else { Placing::ByHash });
        }
        // Some connectors name no group, so the size may be that of any.
        let is_whole = match group {
            Some(group) => group.block_size == size,
            None => self.seen.iter().any(|group| group.block_size == size),
        };
        if is_whole {
            Ok(Placing::ByHash)
        } else if size.is_multiple_of(own) {
            Ok(Placing::Chunk((size / own) as usize))
        } else if own.is_multiple_of(size) && self.sole().is_none() {
            Ok(if is_hashed_alike && !self.has_window() { Placing::Tail } else { Placing::ByHash })
        } else {
            Err(Skip::BlockSizeMismatch)
        }
    }

    /// Returns whether there was anything to learn.
    pub fn learn<'a>(&mut self, stores: impl Iterator<Item = &'a Store>) -> bool {
        let before = self.shape;
        let mut changed = false;
        for store in stores {
            changed |= self.note(store);
            if !store.contents.is_empty() && store.block_size > 0 {
                (self.shape.eagle, self.shape.lookahead) = (store.eagle, store.lookahead);
            }
        }
        if changed {
            self.shape.block_size = self.fitting_size();
        }
        changed || self.shape != before
    }

    /// Whether what was indexed under the earlier shape is still true. A hybrid whose first prompts are short
    /// stores only tails, and those lie in the tree just as whole blocks of their size would.
    pub fn grew_out_of(&self, earlier: Shape) -> bool {
        self.seen.len() > 1
            && self.shape == Shape { block_size: self.shape.block_size, ..earlier }
            && self.shape.block_size.is_multiple_of(earlier.block_size)
    }

    fn note(&mut self, store: &Store) -> bool {
        let index = store.group.unwrap_or_else(|| self.lead());
        let Some(group) = self.seen.iter_mut().find(|group| group.index == index) else {
            let attention = store.attention.unwrap_or(Attention::Full);
            self.seen.push(Group { index, attention, block_size: store.block_size });
            return true;
        };
        let before = (*group, self.tail_size);
        group.attention = store.attention.unwrap_or(group.attention);
        let smaller = group.block_size.min(store.block_size);
        if smaller > 0 && group.block_size != store.block_size {
            self.tail_size = smaller;
        }
        group.block_size = group.block_size.max(store.block_size);
        // A snapshot of an earlier release may have kept the registered size although this one is smaller.
        let is_finer =
            group.attention == Attention::Full && (1..self.shape.block_size).contains(&group.block_size);
        is_finer || (*group, self.tail_size) != before
    }

    /// The smallest size of full attention, or of any group if there is none.
    fn fitting_size(&self) -> u32 {
        let has_full = self.seen.iter().any(|group| group.attention == Attention::Full);
        let decides = |group: &&Group| {
            group.attention == Attention::Full || !has_full && group.attention != Attention::Unused
        };
        let sizes = self.seen.iter().filter(decides).map(|group| group.block_size).filter(|&size| size > 0);
        sizes.min().unwrap_or(self.shape.block_size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(group: u8, attention: Attention, block_size: u32) -> Store {
        Store {
            group: Some(group),
            attention: Some(attention),
            block_size,
            contents: 0..1,
            ..Store::default()
        }
    }

    #[test]
    fn a_short_first_prompt_does_not_fix_the_block_size() {
        let mut groups = Groups::new(128);
        let tails = [store(0, Attention::Full, 128), store(1, Attention::State, 128)];
        groups.learn(tails.iter());
        let earlier = groups.shape;
        assert_eq!((earlier.block_size, groups.tail_size()), (128, None));

        groups.learn([store(0, Attention::Full, 1536), store(1, Attention::State, 1536)].iter());
        assert_eq!((groups.shape.block_size, groups.tail_size()), (1536, Some(128)));
        assert!(groups.grew_out_of(earlier));
        assert_eq!(groups.placing(&tails[0], Some(0)), Ok(Placing::Tail));
    }

    #[test]
    fn tails_make_no_hits_beside_a_window() {
        let mut groups = Groups::new(64);
        let tail = store(0, Attention::Full, 4);
        groups.learn([&store(0, Attention::Full, 64), &tail, &store(1, Attention::Window(8), 4)].into_iter());
        assert_eq!((groups.tail_size(), groups.has_finer_window()), (None, true));
        assert_eq!(groups.placing(&tail, Some(0)), Ok(Placing::ByHash));
    }

    #[test]
    fn a_group_that_does_not_line_up_stops_all_answers() {
        let mut groups = Groups::new(64);
        groups.learn([store(0, Attention::Full, 64), store(1, Attention::State, 48)].iter());
        assert!(!groups.can_answer());
    }
}
