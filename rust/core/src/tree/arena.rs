//! Items addressed by small numbers that are used again.

use std::ops::{Index, IndexMut};

/// Growth adds a page and moves nothing, so it neither stalls nor leaves a freed copy behind.
const PAGE: usize = 256;
/// A number and an offset share 32 bits, and the last number stands for the root.
const MAX_ITEMS: u32 = (1 << 26) - 1;

#[derive(Default)]
pub struct Arena<T> {
    pages: Vec<Box<[T; PAGE]>>,
    issued: u32,
    free: Vec<u32>,
}

impl<T: Default> Arena<T> {
    pub fn add(&mut self, item: T) -> u32 {
        let id = self.free.pop().unwrap_or_else(|| {
            assert!(self.issued < MAX_ITEMS, "a model has too many runs");
            if self.issued as usize == self.pages.len() * PAGE {
                self.pages.push(Box::new(std::array::from_fn(|_| T::default())));
            }
            self.issued += 1;
            self.issued - 1
        });
        self[id] = item;
        id
    }

    /// The number stays readable, as a default item.
    pub fn remove(&mut self, id: u32) -> T {
        self.free.push(id);
        std::mem::take(&mut self[id])
    }

    pub fn len(&self) -> usize {
        self.issued as usize - self.free.len()
    }

    /// Every number in use is below this.
    pub fn bound(&self) -> u32 {
        self.issued
    }
}

impl<T> Index<u32> for Arena<T> {
    type Output = T;

    fn index(&self, id: u32) -> &T {
        &self.pages[id as usize / PAGE][id as usize % PAGE]
    }
}

impl<T> IndexMut<u32> for Arena<T> {
    fn index_mut(&mut self, id: u32) -> &mut T {
        &mut self.pages[id as usize / PAGE][id as usize % PAGE]
    }
}
