//! The settings of the index. Serde gives them the names and units that users write, and Python takes
//! its list of them and their defaults from here.

use serde::{Deserialize, Serialize};

/// Milliseconds, on whichever clock the caller keeps.
pub type Time = u64;

/// Roughly how many blocks a writer deals with before it lets readers in.
pub const SLICE_BLOCKS: usize = 1024;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Report the overlapping length of each lower tier instead of the steps walked on it.
    #[serde(rename = "tier_counts", with = "tier_counts")]
    pub count_segments: bool,
    /// Keep adapters and salts apart. Off, they are ignored in events and queries alike.
    #[serde(rename = "identity_mode", with = "identity_mode")]
    pub identities: bool,
    #[serde(rename = "pending_ttl_secs", with = "seconds")]
    pub pending_ttl: Time,
    #[serde(rename = "content_ttl_secs", with = "seconds")]
    pub content_ttl: Time,
    #[serde(rename = "offload_ttl_secs", with = "seconds")]
    pub offload_ttl: Time,
    #[serde(rename = "pool_ttl_secs", with = "seconds")]
    pub pool_ttl: Time,
    #[serde(rename = "maintenance_interval_secs", with = "seconds")]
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

mod seconds {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Time;

    #[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
    pub fn serialize<S: Serializer>(time: &Time, out: S) -> Result<S::Ok, S::Error> {
        if time.is_multiple_of(1000) {
            out.serialize_u64(time / 1000)
        } else {
            out.serialize_f64(*time as f64 / 1000.0)
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Time, D::Error> {
        Ok((f64::deserialize(from)? * 1000.0) as Time)
    }
}

/// A switch that users spell as one of two words.
macro_rules! two_words {
    ($setting:ident, off: $off:literal, on: $on:literal) => {
        mod $setting {
            use serde::de::Error;
            use serde::{Deserialize, Deserializer, Serializer};

            pub fn serialize<S: Serializer>(on: &bool, out: S) -> Result<S::Ok, S::Error> {
                out.serialize_str(if *on { $on } else { $off })
            }

            pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
                match &*String::deserialize(from)? {
                    $off => Ok(false),
                    $on => Ok(true),
                    other => Err(D::Error::unknown_variant(other, &[$off, $on])),
                }
            }
        }
    };
}

two_words!(tier_counts, off: "steps", on: "segments");
two_words!(identity_mode, off: "legacy", on: "v1");
