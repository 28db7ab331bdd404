//! The settings of the index.

/// Milliseconds, on whichever clock the caller keeps.
pub type Time = u64;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Report the overlapping length of each lower tier instead of the steps walked on it.
    pub count_segments: bool,
    /// Keep adapters and salts apart. Off, they are ignored in events and queries alike.
    pub identities: bool,
    pub pending_ttl: Time,
    pub content_ttl: Time,
    pub offload_ttl: Time,
    pub pool_ttl: Time,
    pub maintenance_interval: Time,
    pub max_query_tokens: usize,
    pub max_name_bytes: usize,
    pub max_waiting_hashes: usize,
    pub max_pool_blocks: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            count_segments: false,
            identities: true,
            pending_ttl: 60_000,
            content_ttl: 300_000,
            offload_ttl: 600_000,
            pool_ttl: 86_400_000,
            maintenance_interval: 30_000,
            max_query_tokens: 1 << 22,
            max_name_bytes: 1 << 10,
            max_waiting_hashes: 1 << 22,
            max_pool_blocks: 50_000_000,
        }
    }
}
