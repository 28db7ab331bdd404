//! Remembers the ids of segments, in bounded memory.
//!
//! Entries are appended to the young one of two generations. When that is full, the old one is emptied
//! and they change places. A hit in the old generation is copied to the young one, so a chat that goes on
//! stays cached. Nothing is allocated per entry, and so nothing fragments.

use std::hash::BuildHasher;
use std::mem;
use std::ops::Range;

use foldhash::quality::RandomState;
use hashbrown::HashTable;
use parking_lot::Mutex;

use crate::error::Result;

/// An entry with its share of a table that has just doubled.
const ENTRY_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, Default)]
pub struct CacheStats {
    pub held_bytes: usize,
    /// Of the text that was asked for.
    pub hit_bytes: u64,
    pub missed_bytes: u64,
}

pub struct SegmentCache {
    generation_bytes: usize,
    hasher: RandomState,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    young: Generation,
    old: Generation,
    stats: CacheStats,
}

#[derive(Default)]
struct Generation {
    entries: HashTable<Entry>,
    /// Each entry's text, then its ids.
    bytes: Vec<u8>,
}

struct Entry {
    hash: u64,
    text: Range<u32>,
    ids_end: u32,
}

impl SegmentCache {
    pub fn new(max_bytes: usize) -> Self {
        let generation_bytes = (max_bytes / 2).min(u32::MAX as usize);
        Self { generation_bytes, hasher: RandomState::default(), state: Mutex::default() }
    }

    /// Appends the ids of `text`, which `encode` appends if they are not known.
    pub fn encode(
        &self,
        text: &str,
        salt: &str,
        ids: &mut Vec<u32>,
        encode: impl FnOnce(&mut Vec<u32>) -> Result<()>,
    ) -> Result<()> {
        // The salt keeps a client from learning by the clock what another has sent.
        let hash = self.hasher.hash_one((salt, text));
        let start = ids.len();
        let mut state = self.state.lock();
        if state.young.copy_ids(hash, text, ids) {
            state.stats.hit_bytes += text.len() as u64;
            return Ok(());
        }
        if state.old.copy_ids(hash, text, ids) {
            state.stats.hit_bytes += text.len() as u64;
        } else {
            state.stats.missed_bytes += text.len() as u64;
            drop(state);
            encode(ids)?;
            state = self.state.lock();
        }

        let size = text.len() + size_of_val(&ids[start..]) + ENTRY_BYTES;
        if size <= self.generation_bytes {
            let State { young, old, .. } = &mut *state;
            if young.size() + size > self.generation_bytes {
                mem::swap(young, old);
                young.entries.clear();
                young.bytes.clear();
            }
            young.insert(hash, text, &ids[start..]);
        }
        Ok(())
    }

    pub fn stats(&self) -> CacheStats {
        let state = self.state.lock();
        CacheStats { held_bytes: state.young.size() + state.old.size(), ..state.stats }
    }
}

impl Generation {
    fn size(&self) -> usize {
        self.bytes.len() + self.entries.len() * ENTRY_BYTES
    }

    /// The text itself is compared, so no choice of texts can make one get the ids of another.
    fn copy_ids(&self, hash: u64, text: &str, ids: &mut Vec<u32>) -> bool {
        let between = |start: u32, end: u32| &self.bytes[start as usize..end as usize];
        let is_it = |entry: &Entry| {
            entry.hash == hash && between(entry.text.start, entry.text.end) == text.as_bytes()
        };
        let Some(entry) = self.entries.find(hash, is_it) else { return false };
        let (words, _) = between(entry.text.end, entry.ids_end).as_chunks();
        ids.extend(words.iter().map(|&word| u32::from_ne_bytes(word)));
        true
    }

    fn insert(&mut self, hash: u64, text: &str, ids: &[u32]) {
        let start = self.bytes.len() as u32;
        self.bytes.extend_from_slice(text.as_bytes());
        let text = start..self.bytes.len() as u32;
        self.bytes.extend(ids.iter().flat_map(|id| id.to_ne_bytes()));
        let entry = Entry { hash, text, ids_end: self.bytes.len() as u32 };
        self.entries.insert_unique(hash, entry, |entry| entry.hash);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the ids, which are the text's bytes, came from the cache.
    fn is_hit(cache: &SegmentCache, text: &str, salt: &str) -> bool {
        let (mut ids, mut is_hit) = (vec![7], true);
        let encode = |ids: &mut Vec<u32>| {
            is_hit = false;
            ids.extend(text.bytes().map(u32::from));
            Ok(())
        };
        cache.encode(text, salt, &mut ids, encode).unwrap();
        assert!(ids.into_iter().eq([7].into_iter().chain(text.bytes().map(u32::from))));
        is_hit
    }

    #[test]
    fn what_is_used_stays_and_the_rest_goes() {
        let cache = SegmentCache::new(4096);
        assert!(!is_hit(&cache, "system prompt", ""));
        for number in 0..1000 {
            assert!(!is_hit(&cache, &format!("turn {number}"), ""));
            assert!(is_hit(&cache, "system prompt", ""));
            assert!(cache.stats().held_bytes <= 4096);
        }
        assert!(!is_hit(&cache, "turn 0", ""));
    }

    #[test]
    fn a_segment_that_does_not_fit_evicts_nothing() {
        let cache = SegmentCache::new(4096);
        is_hit(&cache, "short", "");
        for _ in 0..3 {
            assert!(!is_hit(&cache, &"long".repeat(1000), ""));
        }
        assert!(is_hit(&cache, "short", ""));
    }

    #[test]
    fn salts_share_nothing() {
        let cache = SegmentCache::new(4096);
        assert!(!is_hit(&cache, "secret", "one"));
        assert!(!is_hit(&cache, "secret", "two"));
        assert!(is_hit(&cache, "secret", "one"));
    }

    #[test]
    fn texts_with_one_hash_are_told_apart() {
        let mut generation = Generation::default();
        generation.insert(5, "one", &[1]);
        let mut ids = Vec::new();
        assert!(!generation.copy_ids(5, "two", &mut ids));
        generation.insert(5, "two", &[2]);
        assert!(generation.copy_ids(5, "two", &mut ids));
        assert_eq!(ids, [2]);
    }
}
