//! Content hashes, and how adapters, salts and media are folded into them.

use serde::{Deserialize, Serialize};
use xxhash_rust::const_xxh3::const_custom_default_secret;
use xxhash_rust::xxh3::{xxh3_64_with_secret, xxh3_64_with_seed};

#[cfg(target_endian = "big")]
compile_error!("tokens are hashed as they lie in memory, which must be little-endian");

const SEED: u64 = 1337;
/// Beyond this many bytes XXH3 uses a secret derived from the seed, which is worth deriving only once.
const LONGEST_SEEDED_INPUT: usize = 240;
const SECRET: [u8; 192] = const_custom_default_secret(SEED);

/// Our hash of one block's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContentHash(pub u64);

/// A publisher's opaque label for a block and its whole prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EngineHash(pub u64);

/// How a worker cuts a prompt into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub block_size: u32,
    /// SGLang's EAGLE caches pairs of tokens, so a block also depends on the token after it.
    pub eagle: bool,
    /// With vLLM's drafters a block also depends on so many tokens after it, and on their media.
    #[serde(default)]
    pub lookahead: u32,
}

impl Shape {
    pub fn plain(block_size: u32) -> Self {
        Self { block_size, eagle: false, lookahead: 0 }
    }

    /// How many tokens after a block its content hash covers.
    pub(crate) fn overlap(self) -> usize {
        self.lookahead as usize + usize::from(self.eagle)
    }

    /// One hash per whole block. The block size must not be zero.
    pub fn hashes(self, tokens: &[u32]) -> impl ExactSizeIterator<Item = ContentHash> {
        let size = self.block_size as usize;
        tokens.windows(size + self.overlap()).step_by(size).map(ContentHash::of)
    }
}

impl EngineHash {
    /// A made-up hash for the block that lies `back` blocks before the end of the chunk of this hash.
    pub(crate) fn within_chunk(self, back: usize) -> Self {
        if back == 0 { self } else { Self(ContentHash(self.0).keyed(5, &back.to_le_bytes()).0) }
    }
}

impl ContentHash {
    pub fn of(tokens: &[u32]) -> Self {
        let bytes: &[u8] = bytemuck::cast_slice(tokens);
        Self(if bytes.len() > LONGEST_SEEDED_INPUT {
            xxh3_64_with_secret(bytes, &SECRET)
        } else {
            xxh3_64_with_seed(bytes, SEED)
        })
    }

    /// Gives a prompt's first block the root of its adapter and salt. An empty one is none.
    pub(crate) fn rooted(self, lora_name: &[u8], cache_salt: &[u8]) -> Self {
        [(1, lora_name), (2, cache_salt)]
            .into_iter()
            .filter(|(_, key)| !key.is_empty())
            .fold(self, |hash, (domain, key)| hash.keyed(domain, key))
    }

    pub(crate) fn with_media(self, id: &[u8]) -> Self {
        self.keyed(3, id)
    }

    /// A place in the tree that no query reaches.
    pub(crate) fn unmatchable(self) -> Self {
        self.keyed(4, &[])
    }

    fn keyed(self, domain: u64, key: &[u8]) -> Self {
        let words = [self.0, domain, xxh3_64_with_seed(key, SEED)];
        Self(xxh3_64_with_seed(bytemuck::cast_slice(&words), SEED))
    }
}

pub fn has_repeats(hashes: &[EngineHash]) -> bool {
    if hashes.len() <= 32 {
        return (1..hashes.len()).any(|at| hashes[..at].contains(&hashes[at]));
    }
    hashes.iter().collect::<hashbrown::HashSet<_>>().len() < hashes.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prepared_secret_gives_the_seeded_hash() {
        let tokens: Vec<u32> = (0..600).collect();
        for size in 1..tokens.len() {
            let expected = xxh3_64_with_seed(bytemuck::cast_slice(&tokens[..size]), SEED);
            assert_eq!(ContentHash::of(&tokens[..size]).0, expected, "{size} tokens");
        }
    }

    #[test]
    fn an_adapter_and_a_salt_of_one_name_have_different_roots() {
        let hash = ContentHash::of(&[1, 2, 3, 4]);
        assert_eq!(hash.rooted(b"", b""), hash);
        assert_ne!(hash.rooted(b"x", b""), hash.rooted(b"", b"x"));
    }
}
