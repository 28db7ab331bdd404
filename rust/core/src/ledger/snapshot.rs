//! The ledger in a snapshot. Counts and queues are not stored but rebuilt from the holds.

use serde::{Deserialize, Serialize};

use super::{Account, Ledger, Plane, PlaneKind};
use crate::bits;
use crate::error::{Error, sound};
use crate::tree::{Hold, Holder, Owner, Tree};
use crate::types::event::StreamId;
use crate::types::hash::EngineHash;

#[derive(Serialize, Deserialize)]
struct AccountSnapshot {
    open: bool,
    away: Vec<StreamId>,
    planes: Vec<PlaneKind>,
}

#[derive(Serialize, Deserialize)]
pub struct LedgerSnapshot {
    workers: Vec<AccountSnapshot>,
    pools: Vec<AccountSnapshot>,
    spare_copies: Vec<(Holder, EngineHash, u32)>,
}

impl Ledger {
    pub fn snapshot(&self) -> LedgerSnapshot {
        let snapshot = |account: &Account| AccountSnapshot {
            open: account.open,
            away: account.away.clone(),
            planes: account.planes.iter().map(|plane| plane.kind).collect(),
        };
        let [workers, pools] =
            self.accounts.each_ref().map(|accounts| accounts.iter().map(snapshot).collect());
        let mut spare_copies = Vec::new();
        for (owner, account) in self.accounts() {
            for (index, plane) in account.planes.iter().enumerate() {
                let holder = Holder::new(owner, index);
                spare_copies
                    .extend(plane.copies.iter().map(|(slot, count)| (holder, self.tree.hash(slot), count)));
            }
        }
        LedgerSnapshot { workers, pools, spare_copies }
    }

    /// Appends the tree, in which a remembered hold is stamped with its time.
    pub fn save_tree(&self, out: &mut Vec<u8>) {
        self.tree.save(out, |hold| match self.plane(hold.holder).kind {
            PlaneKind::Remembered(why) => self.account(hold.holder.owner()).memory(why).time_of(hold.stamp),
            _ => hold.stamp,
        });
    }

    pub fn load(snapshot: LedgerSnapshot, trees: &mut &[u8]) -> Result<Self, Error> {
        let accounts = [load_accounts(snapshot.workers)?, load_accounts(snapshot.pools)?];
        let mut ledger = Self { tree: Tree::load(trees)?, accounts, device_planes: Vec::new() };
        let owners: Vec<_> = ledger.accounts().map(|(owner, _)| owner).collect();
        for owner in owners {
            ledger.update_shown(owner);
        }
        ledger.count_holds()?;
        for (holder, hash, count) in snapshot.spare_copies {
            let known = ledger.has_plane(holder).then(|| ledger.known_to(holder.owner(), hash)).flatten();
            let span = known.ok_or_else(|| Error::damaged("a copy is of no block"))?.slot.span();
            let holds = ledger.owner_holds(holder.owner(), span, |kind| kind.location().is_some());
            sound(count > 0 && holds.iter().any(|hold| hold.holder == holder), "a copy is of no block")?;
            ledger.plane_mut(holder).copies.add(span, count);
        }
        Ok(ledger)
    }

    fn has_plane(&self, holder: Holder) -> bool {
        let owner = holder.owner();
        let account = self.accounts[usize::from(owner.is_pool())].get(owner.index());
        account.is_some_and(|account| holder.plane() < account.planes.len())
    }

    fn count_holds(&mut self) -> Result<(), Error> {
        let mut remembered = Vec::new();
        let mut holds: Vec<Hold> = Vec::new();
        for run in 0..self.tree.run_bound() {
            self.tree.holds(run).clone_into(&mut holds);
            for hold in &holds {
                sound(self.has_plane(hold.holder), "a hold has no holder")?;
                let plane = self.plane_mut(hold.holder);
                plane.blocks += bits::count(hold.mask);
                if let PlaneKind::Remembered(why) = plane.kind {
                    remembered.push((*hold, why));
                }
            }
        }
        remembered.sort_by_key(|(hold, _)| hold.stamp);
        for (hold, why) in remembered {
            self.remember(hold.holder.owner(), why, hold.span(), hold.stamp);
        }
        Ok(())
    }
}

fn load_accounts(snapshots: Vec<AccountSnapshot>) -> Result<Vec<Account>, Error> {
    sound(snapshots.len() <= Owner::LIMIT, "it has too many owners")?;
    let load = |AccountSnapshot { open, away, planes }| {
        sound(planes.len() <= Holder::PLANES, "an owner has too many planes")?;
        let planes = planes.into_iter().map(|kind| Plane { kind, ..Plane::default() }).collect();
        let account = Account { planes, away, open, ..Account::default() };
        for (index, plane) in account.planes.iter().enumerate() {
            let repeats =
                matches!(plane.kind, PlaneKind::Remembered(_)) && account.find(plane.kind) != Some(index);
            sound(!repeats && (open || plane.kind == PlaneKind::Retired), "a plane has an impossible kind")?;
        }
        Ok(account)
    };
    snapshots.into_iter().map(load).collect()
}
