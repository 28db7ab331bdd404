//! The backends of a model's pools, and who can reach each.

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::tree::Owner;
use crate::types::event::{KeyForm, StreamId};
use crate::types::host::Host;

/// What a pool's registration says about who can use its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    /// The stream is in this member's own registration.
    Member(u64),
    /// A node pool, whose stream is on this host.
    Node(Option<Host>),
    Central,
}

/// The workers that can use a backend's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Audience {
    Member(u64),
    Host(Host),
    /// As near to one worker as to the next.
    Shared,
}

/// One `backend_id` of a pool's stream.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Backend {
    #[serde(rename = "feed")]
    pub stream: StreamId,
    label: u64,
    /// Its label, if that is an IP address.
    address: Option<Host>,
    reach: Reach,
    /// Its keys have shown a connector that looks prompts up from block 0.
    #[serde(default)]
    pub from_start: bool,
    /// Its keys have named a cache group, so it needs no announcement to say that.
    #[serde(default)]
    pub names_groups: bool,
}

impl Backend {
    pub fn audience(&self) -> Option<Audience> {
        match self.reach {
            Reach::Member(member) => Some(Audience::Member(member)),
            Reach::Node(stream_host) => self.address.or(stream_host).map(Audience::Host),
            Reach::Central => Some(self.address.map_or(Audience::Shared, Audience::Host)),
        }
    }
}

/// Stored as a list of backends.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<(Owner, Backend)>", into = "Vec<(Owner, Backend)>")]
pub struct Pools {
    backends: HashMap<Owner, Backend>,
    by_label: HashMap<(StreamId, u64), Owner>,
}

impl Pools {
    pub fn len(&self) -> usize {
        self.backends.len()
    }

    pub fn find(&self, stream: StreamId, label: &str) -> Option<Owner> {
        self.by_label.get(&(stream, xxh3_64(label.as_bytes()))).copied()
    }

    pub fn get(&self, owner: Owner) -> Option<&Backend> {
        self.backends.get(&owner)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Owner, &Backend)> {
        self.backends.iter().map(|(&owner, backend)| (owner, backend))
    }

    pub fn of_stream(&self, stream: StreamId) -> Vec<Owner> {
        self.iter().filter(|(_, backend)| backend.stream == stream).map(|(owner, _)| owner).collect()
    }

    pub fn add(&mut self, owner: Owner, stream: StreamId, label: &str, reach: Reach) {
        let (label, address) = (xxh3_64(label.as_bytes()), Host::of_address(label));
        self.insert(owner, Backend { stream, label, address, reach, from_start: false, names_groups: false });
    }

    pub fn learn_from_key(&mut self, owner: Owner, key: KeyForm) {
        if key != KeyForm::default()
            && let Some(backend) = self.backends.get_mut(&owner)
        {
            backend.from_start |= key.from_start;
            backend.names_groups |= key.group.is_some();
        }
    }

    fn insert(&mut self, owner: Owner, backend: Backend) {
        self.by_label.insert((backend.stream, backend.label), owner);
        self.backends.insert(owner, backend);
    }

    pub fn remove(&mut self, owner: Owner) {
        if let Some(backend) = self.backends.remove(&owner) {
            self.by_label.remove(&(backend.stream, backend.label));
        }
    }

    pub fn set_reach(&mut self, stream: StreamId, reach: Reach) {
        self.backends
            .values_mut()
            .filter(|backend| backend.stream == stream)
            .for_each(|backend| backend.reach = reach);
    }
}

impl From<Vec<(Owner, Backend)>> for Pools {
    fn from(backends: Vec<(Owner, Backend)>) -> Self {
        let mut pools = Self::default();
        for (owner, backend) in backends {
            pools.remove(owner);
            pools.insert(owner, backend);
        }
        pools
    }
}

impl From<Pools> for Vec<(Owner, Backend)> {
    fn from(pools: Pools) -> Self {
        pools.backends.into_iter().collect()
    }
}
