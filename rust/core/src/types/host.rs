//! Hosts, compared as addresses: without scheme, brackets or port.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Host(u64);

impl Host {
    /// The host of a stream's URL, be it an address or a name. An `ipc://` URL has none.
    pub fn of_url(url: &str) -> Option<Self> {
        let name = || Self(xxh3_64(host_part(url).to_ascii_lowercase().as_bytes()));
        url.starts_with("tcp://").then(|| Self::of_address(url).unwrap_or_else(name))
    }

    /// The host in a pool's `backend_id`, if that is an IP address.
    pub fn of_address(text: &str) -> Option<Self> {
        let address: IpAddr = text.parse().or_else(|_| host_part(text).parse()).ok()?;
        let octets = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        Some(Self(xxh3_64(&octets)))
    }
}

fn host_part(text: &str) -> &str {
    let text = text.split_once("://").map_or(text, |(_, rest)| rest);
    match text.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next().unwrap_or(bracketed),
        None => text.rsplit_once(':').map_or(text, |(host, _)| host),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_address_are_one_host() {
        for spelling in ["::1", "[::1]", "[0:0::1]:9", "tcp://[::1]:7"] {
            assert_eq!(Host::of_address(spelling), Host::of_url("tcp://[::1]:5557"), "{spelling}");
        }
        for spelling in ["127.0.0.2", "127.0.0.2:9", "tcp://127.0.0.2:7", "::ffff:127.0.0.2"] {
            assert_eq!(Host::of_address(spelling), Host::of_url("tcp://127.0.0.2:5557"), "{spelling}");
        }
        assert_ne!(Host::of_address("127.0.0.2"), Host::of_address("127.0.0.3"));
        assert_eq!(Host::of_address("pool-a"), None);
    }
}
