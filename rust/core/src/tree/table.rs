//! A hash table from 64-bit hashes to 32-bit references, for keys that are stored elsewhere.
//!
//! General tables fall short here in three ways: a batch of probes cannot be prefetched, growth reads
//! every key again, and it stalls for the whole table at once.

use super::shard::{Probe, Shard};

const SHARDS: usize = 256;
const MIX: u64 = 0x9E37_79B9_7F4A_7C15;

/// A key's hash.
#[derive(Clone, Copy, Default)]
pub struct Key(u64);

impl Key {
    #[inline]
    pub fn new(key: u64, context: u32) -> Self {
        let product =
            u128::from(key ^ u64::from(context).wrapping_add(1).wrapping_mul(MIX)) * u128::from(MIX);
        Self((product as u64 ^ (product >> 64) as u64).wrapping_mul(MIX))
    }

    fn shard(self) -> usize {
        (self.0 >> 24) as usize % SHARDS
    }

    fn probe(self) -> Probe {
        Probe((self.0 >> 32) as u32)
    }
}

pub struct Table {
    shards: Box<[Shard; SHARDS]>,
}

impl Default for Table {
    fn default() -> Self {
        Self { shards: Box::new(std::array::from_fn(|_| Shard::default())) }
    }
}

impl Table {
    pub fn len(&self) -> usize {
        self.shards.iter().map(Shard::len).sum()
    }

    /// Asks for the bucket in which a probe begins.
    #[inline]
    pub fn prefetch(&self, key: Key) {
        self.shards[key.shard()].prefetch(key.probe());
    }

    /// Reads that bucket, and asks for the key's entry, or for the one that it would get.
    #[inline]
    pub fn prefetch_entry(&self, key: Key, is_new: bool) {
        self.shards[key.shard()].prefetch_entry(key.probe(), is_new);
    }

    /// What a key probably stands for, judging by its first bucket alone.
    #[inline]
    pub fn guess(&self, key: Key) -> Option<u32> {
        self.shards[key.shard()].guess(key.probe())
    }

    #[inline]
    pub fn find(&self, key: Key, is_it: impl Fn(u32) -> bool) -> Option<u32> {
        self.shards[key.shard()].find(key.probe(), is_it)
    }

    /// Returns false, and adds nothing, if the key is there already.
    #[inline]
    pub fn insert(&mut self, key: Key, value: u32, is_it: impl Fn(u32) -> bool) -> bool {
        self.shards[key.shard()].insert(key.probe(), value, is_it)
    }

    /// The key must be there, with this value.
    #[inline]
    pub fn remove(&mut self, key: Key, value: u32) {
        self.shards[key.shard()].remove(key.probe(), value);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    /// Keys come and go in a window, and then all go.
    fn churn(window: u32, key: impl Fn(u32) -> Key) {
        let mut table = Table::default();
        let find = |table: &Table, number| table.find(key(number), |value| value == number);
        for number in 0..6 * window {
            if number < 5 * window {
                assert!(table.insert(key(number), number, |value| value == number));
                assert!(!table.insert(key(number), 0, |value| value == number));
            }
            if let Some(old) = number.checked_sub(window) {
                assert_eq!(find(&table, old), Some(old));
                table.remove(key(old), old);
                assert_eq!(find(&table, old), None);
            }
        }
        assert_eq!(table.len(), 0);
    }

    #[test]
    fn entries_survive_growth_churn_and_shrinking() {
        churn(50_000, |number| Key::new(number.into(), 0));
    }

    #[test]
    fn it_agrees_with_a_hash_map() {
        // Keys that share a shard, or a bucket and a tag too, take the paths that random keys rarely do.
        let spreads: [fn(u32) -> Key; 3] = [
            |number| Key::new(number.into(), 0),
            |number| Key(Key::new(number.into(), 0).0 & !0xffff_ffff),
            |number| Key(Key::new((number % 200).into(), 0).0),
        ];
        for (seed, key) in spreads.into_iter().enumerate() {
            let mut random = fastrand::Rng::with_seed(seed as u64);
            let (mut table, mut model) = (Table::default(), HashMap::new());
            for step in 0..60_000 {
                let number = random.u32(..4000);
                // A value stands for its key, as a slot does, and differs from one insertion to the next.
                let (value, is_it) = (step << 12 | number, |value| value % 4096 == number);
                assert_eq!(table.find(key(number), is_it), model.get(&number).copied());
                let is_growing = step / 15_000 % 2 == 0;
                if random.u8(..10) < if is_growing { 8 } else { 1 } {
                    assert_eq!(table.insert(key(number), value, is_it), !model.contains_key(&number));
                    model.entry(number).or_insert(value);
                } else if let Some(value) = model.remove(&number) {
                    table.remove(key(number), value);
                }
            }
            assert_eq!(table.len(), model.len());
        }
    }

    #[test]
    fn entries_whose_hashes_collide_survive_too() {
        for distinct in [1, 3, 50] {
            churn(300, |number| Key(u64::from(u32::MAX - number % distinct) << 32));
        }
    }
}
