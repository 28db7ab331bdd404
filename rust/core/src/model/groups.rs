//! A worker's cache groups and block size, as its device stores reveal them.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::types::event::{Attention, Skip, Store};
use crate::types::hash::Shape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub index: u8,
    pub attention: Attention,
    /// Zero until an event says.
    block_size: u32,
}

/// Stands for the groups of a worker whose device has stored nothing yet.
const ONLY_GROUP: Group = Group { index: 0, attention: Attention::Full, block_size: 0 };

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Groups {
    registered_size: u32,
    /// The blocks in which the index knows this worker.
    pub shape: Shape,
    seen: SmallVec<Group, 2>,
}

/// How the blocks of a store find their place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placing {
    ByContent,
    ByHash,
}

impl Groups {
    pub fn new(registered_size: u32) -> Self {
        Self { registered_size, shape: Shape::plain(registered_size), seen: SmallVec::new() }
    }

    /// As registered: a restarted engine may be configured differently.
    pub fn unlearned(&self) -> Self {
        Self::new(self.registered_size)
    }

    pub fn is_sound(&self) -> bool {
        self.registered_size > 0 && self.shape.block_size > 0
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

    /// How many of the index's blocks make one of the group's.
    pub fn stride(&self, group: &Group) -> Result<usize, Skip> {
        match group.block_size {
            _ if group.attention == Attention::Unused => Err(Skip::UnusedGroup),
            size if size == 0 || size == self.shape.block_size => Ok(1),
            size if size % self.shape.block_size == 0 => Ok((size / self.shape.block_size) as usize),
            _ => Err(Skip::FinerGroup),
        }
    }

    /// The groups that the index follows, with their strides.
    pub fn followed(&self) -> impl Iterator<Item = (&Group, usize)> {
        self.all().iter().filter_map(|group| Some((group, self.stride(group).ok()?)))
    }

    /// The number of the only group, if there is just one and it is of full attention.
    pub fn sole(&self) -> Option<u8> {
        match self.all() {
            [Group { index, attention: Attention::Full, .. }] => Some(*index),
            _ => None,
        }
    }

    /// Groups are numbered from zero, so without full attention and without group 0 one is still unseen.
    pub fn is_plausible(&self) -> bool {
        self.followed().any(|(group, _)| group.attention == Attention::Full || group.index == 0)
    }

    pub fn skips_any(&self) -> bool {
        self.seen.iter().any(|group| self.stride(group) == Err(Skip::FinerGroup))
    }

    pub fn placing(&self, store: &Store, group: Option<u8>, on_device: bool) -> Result<Placing, Skip> {
        let stride = group.and_then(|index| self.find(index)).map_or(Ok(1), |group| self.stride(group))?;
        let fits =
            store.block_size == 0 || store.block_size as usize == stride * self.shape.block_size as usize;
        // A placeholder's size says nothing: its hashes are all that it has.
        if !fits && (on_device || !store.contents.is_empty()) {
            return Err(Skip::BlockSizeMismatch);
        }
        let is_hashed_alike = stride == 1 && store.eagle == self.shape.eagle && !store.contents.is_empty();
        Ok(if is_hashed_alike { Placing::ByContent } else { Placing::ByHash })
    }

    /// Returns whether there was anything to learn.
    pub fn learn<'a>(&mut self, stores: impl Iterator<Item = &'a Store>) -> bool {
        let before = self.shape;
        let mut changed = false;
        for store in stores {
            changed |= self.note(store);
            if !store.contents.is_empty() && store.block_size > 0 {
                self.shape.eagle = store.eagle;
            }
        }
        if changed {
            self.shape.block_size = self.fitting_size();
        }
        changed || self.shape != before
    }

    fn note(&mut self, store: &Store) -> bool {
        let index = store.group.unwrap_or_else(|| self.lead());
        let Some(group) = self.seen.iter_mut().find(|group| group.index == index) else {
            let attention = store.attention.unwrap_or(Attention::Full);
            self.seen.push(Group { index, attention, block_size: store.block_size });
            return true;
        };
        let before = *group;
        group.attention = store.attention.unwrap_or(group.attention);
        // A smaller size within one group describes part of a block.
        if group.block_size != self.registered_size {
            group.block_size = group.block_size.max(store.block_size);
        }
        *group != before
    }

    fn fitting_size(&self) -> u32 {
        let has_full = self.seen.iter().any(|group| group.attention == Attention::Full);
        let decides = |group: &&Group| {
            group.attention == Attention::Full || !has_full && group.attention != Attention::Unused
        };
        let sizes =
            || self.seen.iter().filter(decides).map(|group| group.block_size).filter(|&size| size > 0);
        let current = self.shape.block_size;
        if current == self.registered_size && sizes().any(|size| size == current) {
            return current;
        }
        sizes().min().unwrap_or(current)
    }
}
