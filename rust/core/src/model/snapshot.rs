//! One model in a snapshot.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::fine_blocks::FineBlocks;
use super::{ModelIndex, Worker, Workers};
use crate::config::Config;
use crate::error::{Error, sound};
use crate::ledger::{Ledger, LedgerSnapshot};
use crate::lower_tier::{AnnouncedGroups, Pending, Pools};
use crate::tree::Owner;

/// All but the tree, which is stored in a packed form of its own.
#[derive(Serialize, Deserialize)]
pub struct ModelSnapshot<'a> {
    ledger: LedgerSnapshot,
    workers: Cow<'a, Workers>,
    pools: Cow<'a, Pools>,
    pending: Cow<'a, Pending>,
    has_lower_tier: bool,
    #[serde(default)]
    announced_groups: Cow<'a, AnnouncedGroups>,
    #[serde(default)]
    fine_blocks: Cow<'a, FineBlocks>,
    #[serde(default)]
    sparse_groups: Cow<'a, BTreeSet<u8>>,
}

impl ModelIndex {
    pub fn snapshot(&self) -> ModelSnapshot<'_> {
        ModelSnapshot {
            ledger: self.ledger.snapshot(),
            workers: Cow::Borrowed(&self.workers),
            pools: Cow::Borrowed(&self.pools),
            pending: Cow::Borrowed(&self.pending),
            has_lower_tier: self.has_lower_tier,
            announced_groups: Cow::Borrowed(&self.announced_groups),
            fine_blocks: Cow::Borrowed(&self.fine_blocks),
            sparse_groups: Cow::Borrowed(&self.sparse_groups),
        }
    }

    pub fn save_tree(&self, out: &mut Vec<u8>) {
        self.ledger.save_tree(out);
    }

    /// Takes its tree off the front of `trees`.
    pub fn load(snapshot: ModelSnapshot, trees: &mut &[u8], config: Config) -> Result<Self, Error> {
        let mut index = Self {
            ledger: Ledger::load(snapshot.ledger, trees)?,
            workers: snapshot.workers.into_owned(),
            pools: snapshot.pools.into_owned(),
            pending: snapshot.pending.into_owned(),
            has_lower_tier: snapshot.has_lower_tier,
            announced_groups: snapshot.announced_groups.into_owned(),
            fine_blocks: snapshot.fine_blocks.into_owned(),
            sparse_groups: snapshot.sparse_groups.into_owned(),
            ..Self::new(config)
        };
        let is_open = |owner| index.ledger.is_open(owner);
        let has_account = |(owner, worker): (Owner, &Worker)| {
            !owner.is_pool() && is_open(owner) && worker.groups.is_sound() && worker.own_tiers.is_sound()
        };
        sound(index.workers.iter().all(has_account), "a worker has no account")?;
        sound(index.pools.iter().all(|(pool, _)| pool.is_pool() && is_open(pool)), "a pool has no account")?;
        // Snapshots of earlier releases lack them.
        for owner in index.workers.iter().map(|(owner, _)| owner).collect::<Vec<_>>() {
            index.note_sparse_groups(owner);
        }
        Ok(index)
    }

    /// The worker that stands for a member.
    pub fn member_of(&self, owner: Owner) -> Option<u64> {
        Some(self.workers.get(owner)?.member)
    }
}
