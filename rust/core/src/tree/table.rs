//! A hash table from 64-bit hashes to 32-bit references, for keys that are stored elsewhere.
//!
//! General tables fall short here in three ways: a batch of probes cannot be prefetched, growth reads
//! every key again, and it stalls for the whole table at once.

use wide::u32x8;

use crate::prefetch::prefetch;

const SHARDS: usize = 256;
/// Buckets come in pages of one size, so what a resize frees serves the next and no memory is stranded.
const PAGE: usize = 16;
const ENTRIES: usize = 7;
const MIX: u64 = 0x9E37_79B9_7F4A_7C15;

/// Spreads a key of two words.
pub fn spread(key: u64, context: u32) -> u64 {
    let product = u128::from(key ^ u64::from(context).wrapping_add(1).wrapping_mul(MIX)) * u128::from(MIX);
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(MIX)
}

/// One cache line.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Bucket {
    /// Zero where free.
    tags: [u32; ENTRIES],
    values: [u32; ENTRIES],
    /// How many entries went on to later buckets because this one was full, by some bits of their tags.
    /// A count that reaches its maximum stays there.
    passed: [u8; 8],
}

impl Bucket {
    fn tagged(&self, tag: u32) -> impl Iterator<Item = usize> + use<> {
        let words = std::array::from_fn(|at| self.tags.get(at).copied().unwrap_or(self.values[0]));
        let equal = u32x8::from_array(words).simd_eq(u32x8::splat(tag)).to_bitmask();
        crate::bits::each(u64::from(equal) & crate::bits::below(ENTRIES))
    }

    fn was_passed_by(&self, tag: u32) -> bool {
        self.passed[class(tag)] != 0
    }

    fn count_passing(&mut self, tag: u32, change: i8) {
        let passed = &mut self.passed[class(tag)];
        if *passed != u8::MAX {
            *passed = passed.wrapping_add_signed(change);
        }
    }
}

fn class(tag: u32) -> usize {
    (tag >> 1) as usize % 8
}

#[derive(Default)]
struct Shard {
    pages: Box<[Box<[Bucket; PAGE]>]>,
    len: usize,
}

impl Shard {
    fn size(&self) -> usize {
        self.pages.len() * PAGE
    }

    fn get(&self, bucket: usize) -> Option<&Bucket> {
        Some(&self.pages.get(bucket / PAGE)?[bucket % PAGE])
    }

    fn get_mut(&mut self, bucket: usize) -> &mut Bucket {
        &mut self.pages[bucket / PAGE][bucket % PAGE]
    }

    fn home(&self, tag: u32) -> usize {
        (tag as usize * self.size()) >> 32
    }

    fn next(&self, bucket: usize) -> usize {
        if bucket + 1 == self.size() { 0 } else { bucket + 1 }
    }

    #[inline]
    fn locate(&self, tag: u32, is_it: impl Fn(u32) -> bool) -> Option<(usize, usize)> {
        let mut at = self.home(tag);
        for _ in 0..self.size() {
            let bucket = self.get(at)?;
            if let Some(entry) = bucket.tagged(tag).find(|&entry| is_it(bucket.values[entry])) {
                return Some((at, entry));
            }
            if !bucket.was_passed_by(tag) {
                break;
            }
            at = self.next(at);
        }
        None
    }

    #[inline]
    fn put(&mut self, tag: u32, value: u32) {
        let mut at = self.home(tag);
        loop {
            let bucket = self.get_mut(at);
            if let Some(entry) = bucket.tagged(0).next() {
                (bucket.tags[entry], bucket.values[entry]) = (tag, value);
                return;
            }
            bucket.count_passing(tag, 1);
            at = self.next(at);
        }
    }

    /// Leaves the shard three fifths full.
    #[cold]
    fn resize(&mut self) {
        let pages = (self.len * 5).div_ceil(PAGE * ENTRIES * 3);
        let old = std::mem::replace(&mut self.pages, (0..pages).map(|_| Box::default()).collect());
        for bucket in old.iter().flat_map(|page| page.iter()) {
            for (&tag, &value) in bucket.tags.iter().zip(&bucket.values).filter(|(tag, _)| **tag != 0) {
                self.put(tag, value);
            }
        }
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

/// The shard and the tag, which is never zero.
fn split(hash: u64) -> (usize, u32) {
    ((hash >> 24) as usize % SHARDS, (hash >> 32) as u32 | 1)
}

impl Table {
    pub fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.len).sum()
    }

    /// Asks for the bucket in which a probe begins.
    #[inline]
    pub fn warm(&self, hash: u64) {
        let (shard, tag) = split(hash);
        let shard = &self.shards[shard];
        if let Some(bucket) = shard.get(shard.home(tag)) {
            prefetch(bucket);
        }
    }

    /// Reads that bucket, and asks for the next if the probe or an insertion will go on to it.
    #[inline]
    fn warm_overflow(&self, hash: u64) {
        let (shard, tag) = split(hash);
        let shard = &self.shards[shard];
        let home = shard.home(tag);
        if let Some(bucket) = shard.get(home) {
            let goes_on = bucket.was_passed_by(tag) | bucket.tagged(0).next().is_none();
            shard
                .get(std::hint::select_unpredictable(goes_on, shard.next(home), home))
                .inspect(|&bucket| prefetch(bucket));
        }
    }

    /// Visits each hash, while the buckets of later ones are on their way. Stops where `visit` fails.
    #[inline]
    pub fn visit(&mut self, hashes: &[u64], mut visit: impl FnMut(&mut Self, usize) -> bool) {
        /// About as many cache misses as a core keeps in flight.
        const AHEAD: usize = 20;
        const OVERFLOW_AHEAD: usize = 8;
        hashes.iter().take(AHEAD).for_each(|&hash| self.warm(hash));
        for at in 0..hashes.len() {
            if let Some(&hash) = hashes.get(at + AHEAD) {
                self.warm(hash);
            }
            if let Some(&hash) = hashes.get(at + OVERFLOW_AHEAD) {
                self.warm_overflow(hash);
            }
            if !visit(self, at) {
                return;
            }
        }
    }

    /// What a hash probably stands for, judging by its first bucket alone.
    #[inline]
    pub fn guess(&self, hash: u64) -> Option<u32> {
        let (shard, tag) = split(hash);
        let shard = &self.shards[shard];
        let bucket = shard.get(shard.home(tag))?;
        bucket.tagged(tag).next().map(|entry| bucket.values[entry])
    }

    #[inline]
    pub fn find(&self, hash: u64, is_it: impl Fn(u32) -> bool) -> Option<u32> {
        let (shard, tag) = split(hash);
        let shard = &self.shards[shard];
        shard.locate(tag, is_it).and_then(|(bucket, entry)| Some(shard.get(bucket)?.values[entry]))
    }

    #[inline]
    pub fn insert(&mut self, hash: u64, value: u32) {
        let (shard, tag) = split(hash);
        let shard = &mut self.shards[shard];
        shard.len += 1;
        if shard.len * 4 > shard.size() * ENTRIES * 3 {
            shard.resize();
        }
        shard.put(tag, value);
    }

    #[inline]
    pub fn remove(&mut self, hash: u64, value: u32) {
        let (shard, tag) = split(hash);
        let shard = &mut self.shards[shard];
        let (found, entry) = shard.locate(tag, |held| held == value).expect("only entries are removed");
        shard.get_mut(found).tags[entry] = 0;
        let mut at = shard.home(tag);
        while at != found {
            shard.get_mut(at).count_passing(tag, -1);
            at = shard.next(at);
        }
        shard.len -= 1;
        if shard.len == 0 || shard.len + PAGE < shard.size() {
            shard.resize();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_survive_growth_churn_and_shrinking() {
        const WINDOW: u32 = 20_000;
        let mut table = Table::default();
        let hash = |key: u32| spread(u64::from(key), 0);
        for key in 0..5 * WINDOW {
            table.insert(hash(key), key);
            if let Some(old) = key.checked_sub(WINDOW) {
                table.remove(hash(old), old);
                assert_eq!(table.find(hash(old), |value| value == old), None);
            }
        }
        for key in 4 * WINDOW..5 * WINDOW {
            assert_eq!(table.find(hash(key), |value| value == key), Some(key));
            table.remove(hash(key), key);
        }
        assert!(table.shards.iter().all(|shard| shard.pages.is_empty()));
    }
}
