//! One part of a table, which grows and shrinks by itself.
//!
//! Tags are kept apart from the entries. They alone show that a key is new and which entry to remove, and
//! at two bytes each they stay in the cache for much longer.

use bytemuck::{Pod, Zeroable, cast};
use wide::{i8x16, i16x8};

use crate::bits;
use crate::prefetch::prefetch_line;

const ENTRIES: usize = 28;
const FULL: u32 = (1 << ENTRIES) - 1;

/// A hash. Its high bits choose the first bucket to look in, and its low half is the tag.
#[derive(Clone, Copy)]
pub struct Probe(pub u32);

impl Probe {
    fn tag(self) -> u16 {
        self.0 as u16
    }

    /// Its count in [`Bucket::passed`].
    fn class(self) -> u32 {
        0xf << (self.0 % 8 * 4)
    }
}

/// One cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Bucket {
    tags: [u16; ENTRIES],
    used: u32,
    /// Eight counts of the entries that went on to later buckets because this one was full. A count that
    /// reaches its maximum stays there.
    passed: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(2))]
struct Entry {
    value: u32,
    /// What growth needs of the hash besides the tag.
    high_half: u16,
}

impl Bucket {
    #[inline]
    fn tagged(&self, probe: Probe) -> u32 {
        let tag = i16x8::splat(probe.tag().cast_signed());
        let equal = cast::<_, [i16x8; 4]>(*self).map(|tags| tags.simd_eq(tag));
        let [low, high] = cast::<_, [_; 2]>(equal).map(|half| i8x16::from_i16x16_saturate(half).to_bitmask());
        (low | high << 16) & self.used
    }

    fn was_passed_by(&self, probe: Probe) -> bool {
        self.passed & probe.class() != 0
    }

    fn count_passing(&mut self, probe: Probe, change: i32) {
        if !self.passed & probe.class() != 0 {
            self.passed = self.passed.wrapping_add_signed(change << probe.class().trailing_zeros());
        }
    }
}

#[derive(Default)]
pub struct Shard {
    buckets: Box<[Bucket]>,
    entries: Box<[[Entry; ENTRIES]]>,
    len: usize,
}

impl Shard {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn prefetch(&self, probe: Probe) {
        prefetch_line(self.buckets.as_ptr().wrapping_add(self.home(probe)));
    }

    #[inline]
    pub fn prefetch_entry(&self, probe: Probe, is_new: bool) {
        let home = self.home(probe);
        let Some(bucket) = self.buckets.get(home) else { return };
        let entry = if is_new { !bucket.used } else { bucket.tagged(probe) }.trailing_zeros();
        prefetch_line(self.entries.as_ptr().wrapping_add(home).cast::<Entry>().wrapping_add(entry as usize));
        if bucket.was_passed_by(probe) || bucket.used == FULL {
            prefetch_line(self.buckets.as_ptr().wrapping_add(home + 1));
        }
    }

    #[inline]
    pub fn guess(&self, probe: Probe) -> Option<u32> {
        let home = self.home(probe);
        let entry = self.buckets.get(home)?.tagged(probe).trailing_zeros();
        Some(self.entries[home].get(entry as usize)?.value)
    }

    #[inline]
    pub fn find(&self, probe: Probe, is_it: impl Fn(u32) -> bool) -> Option<u32> {
        self.locate(probe, is_it).map(|(bucket, entry)| self.entries[bucket][entry].value)
    }

    #[inline]
    pub fn insert(&mut self, probe: Probe, value: u32, is_it: impl Fn(u32) -> bool) -> bool {
        if self.len * 5 >= self.buckets.len() * ENTRIES * 4 {
            // The hash picks how much to grow. Equal shards would all grow at once, and the memory in jumps.
            self.resize(self.len + 1 + self.len * usize::from(probe.tag()) / (4 << 16));
        }
        let home = &self.buckets[self.home(probe)];
        if home.tagged(probe) != 0 || home.was_passed_by(probe) {
            std::hint::cold_path();
            if self.locate(probe, is_it).is_some() {
                return false;
            }
        }
        self.put(probe, value);
        self.len += 1;
        true
    }

    /// The entry must be there. A tag that is alone in its bucket is then known to be its own, and is
    /// removed without reading the value, which would miss the cache.
    #[inline]
    pub fn remove(&mut self, probe: Probe, value: u32) {
        debug_assert!(self.locate(probe, |held| held == value).is_some(), "only entries are removed");
        let home = self.home(probe);
        let bucket = &mut self.buckets[home];
        let tagged = bucket.tagged(probe);
        if tagged.is_power_of_two() && !bucket.was_passed_by(probe) {
            bucket.used ^= tagged;
        } else {
            self.remove_one_of_several(probe, value);
        }
        self.len -= 1;
        if self.len == 0 || self.len + ENTRIES < self.buckets.len() * ENTRIES / 4 {
            self.resize(self.len);
        }
    }

    #[cold]
    fn remove_one_of_several(&mut self, probe: Probe, value: u32) {
        let (found, entry) = self.locate(probe, |held| held == value).expect("only entries are removed");
        self.buckets[found].used ^= 1 << entry;
        let mut at = self.home(probe);
        while at != found {
            self.buckets[at].count_passing(probe, -1);
            at = self.next(at);
        }
    }

    fn home(&self, probe: Probe) -> usize {
        (probe.0 as usize * self.buckets.len()) >> 32
    }

    fn next(&self, bucket: usize) -> usize {
        if bucket + 1 == self.buckets.len() { 0 } else { bucket + 1 }
    }

    #[inline]
    fn locate(&self, probe: Probe, is_it: impl Fn(u32) -> bool) -> Option<(usize, usize)> {
        let mut at = self.home(probe);
        for _ in 0..self.buckets.len() {
            let bucket = &self.buckets[at];
            let mut tagged = bits::each(bucket.tagged(probe).into());
            if let Some(entry) = tagged.find(|&entry| is_it(self.entries[at][entry].value)) {
                return Some((at, entry));
            }
            if !bucket.was_passed_by(probe) {
                break;
            }
            at = self.next(at);
        }
        None
    }

    #[inline]
    fn put(&mut self, probe: Probe, value: u32) {
        let mut at = self.home(probe);
        while self.buckets[at].used == FULL {
            self.buckets[at].count_passing(probe, 1);
            at = self.next(at);
        }
        let bucket = &mut self.buckets[at];
        let entry = bucket.used.trailing_ones() as usize;
        bucket.used |= 1 << entry;
        bucket.tags[entry] = probe.tag();
        self.entries[at][entry] = Entry { value, high_half: (probe.0 >> 16) as u16 };
    }

    /// So many entries leave the shard two thirds full.
    #[cold]
    fn resize(&mut self, len: usize) {
        let size = (len * 3).div_ceil(ENTRIES * 2);
        let buckets = std::mem::replace(&mut self.buckets, bytemuck::zeroed_slice_box(size));
        let entries = std::mem::replace(&mut self.entries, bytemuck::zeroed_slice_box(size));
        for (bucket, entries) in buckets.iter().zip(&entries) {
            for entry in bits::each(bucket.used.into()) {
                let Entry { value, high_half } = entries[entry];
                self.put(Probe(u32::from(high_half) << 16 | u32::from(bucket.tags[entry])), value);
            }
        }
    }
}
