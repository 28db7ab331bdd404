//! Owners' accounts, and the kinds of their planes.

use serde::{Deserialize, Serialize};

use super::Ledger;
use super::copies::Copies;
use super::remembered::{Memory, Remembered};
use crate::bits;
use crate::config::Time;
use crate::tree::{Holder, Owner};
use crate::types::event::{StreamId, Tier};

/// With more stale planes than this, they are swept at once, so that an owner stays below [`Holder::PLANES`].
const CROWDED_PLANES: usize = 512;

/// Where blocks are cached, and who said so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    #[serde(rename = "feed")]
    pub stream: StreamId,
    pub tier: Tier,
    /// None where the events name no group.
    pub group: Option<u8>,
    /// False while the blocks are in doubt: remembered, but not reported.
    pub confirmed: bool,
    /// Tells apart stores on one tier, in the order in which the worker met them. Zero is the engine's own.
    #[serde(default)]
    pub ownership: u8,
    /// How many clears a lower tier's blocks may or may not have outlived. Zero if that is not the doubt.
    #[serde(default)]
    pub clears: u8,
}

impl Location {
    pub fn new(stream: StreamId, tier: Tier, group: Option<u8>) -> Self {
        Self { stream, tier, group, confirmed: true, ownership: 0, clears: 0 }
    }
}

/// What it means that a plane has a block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PlaneKind {
    /// Means nothing any more; free once the sweep has taken its blocks.
    #[default]
    Retired,
    Cache(Location),
    #[serde(rename = "Recalled")]
    Remembered(Remembered),
    /// Emptied at that time, and kept so that its hashes stay known.
    Cleared(Time),
}

impl PlaneKind {
    pub fn location(&self) -> Option<&Location> {
        match self {
            Self::Cache(location) => Some(location),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct Plane {
    pub kind: PlaneKind,
    /// The tier on which queries see it, if they do.
    pub shown: Option<Tier>,
    pub blocks: usize,
    pub copies: Copies,
}

#[derive(Default)]
pub struct Account {
    pub planes: Vec<Plane>,
    /// Streams whose connection dropped, and whose blocks are therefore hidden.
    pub(super) away: Vec<StreamId>,
    pub(super) memories: [Memory; 2],
    pub(super) open: bool,
}

impl Account {
    pub(super) fn find(&self, kind: PlaneKind) -> Option<usize> {
        self.planes.iter().position(|plane| plane.kind == kind)
    }

    /// Whether the sweep has to empty this plane: it is retired, or an earlier one has the same kind.
    pub(super) fn is_stale(&self, plane: usize) -> bool {
        match self.planes[plane].kind {
            PlaneKind::Retired => true,
            kind @ PlaneKind::Cache(_) => self.find(kind) != Some(plane),
            _ => false,
        }
    }

    pub fn blocks(&self, chosen: impl Fn(&Plane) -> bool) -> usize {
        self.planes.iter().filter(|plane| chosen(plane)).map(|plane| plane.blocks).sum()
    }

    pub fn stale_blocks(&self) -> usize {
        (0..self.planes.len())
            .filter(|&plane| self.is_stale(plane))
            .map(|plane| self.planes[plane].blocks)
            .sum()
    }
}

impl Ledger {
    /// A new owner, unless there are too many.
    pub fn open(&mut self, is_pool: bool) -> Option<Owner> {
        let accounts = &mut self.accounts[usize::from(is_pool)];
        let is_free = |account: &Account| !account.open && account.blocks(|_| true) == 0;
        let index = accounts.iter().position(is_free).unwrap_or(accounts.len());
        if index == Owner::LIMIT {
            return None;
        }
        accounts.resize_with(accounts.len().max(index + 1), Account::default);
        accounts[index] = Account { open: true, ..Account::default() };
        Some(Owner::new(is_pool, index))
    }

    pub fn close(&mut self, owner: Owner) {
        self.recast(owner, |_| PlaneKind::Retired);
        self.account_mut(owner).open = false;
    }

    pub fn is_open(&self, owner: Owner) -> bool {
        let account = self.accounts[usize::from(owner.is_pool())].get(owner.index());
        owner == Owner::new(owner.is_pool(), owner.index()) && account.is_some_and(|account| account.open)
    }

    /// Forgets every block, and keeps the owners.
    pub fn reset(&mut self) {
        self.tree = crate::tree::Tree::default();
        for account in self.accounts.iter_mut().flatten() {
            (account.planes, account.memories) = Default::default();
        }
    }

    pub fn account(&self, owner: Owner) -> &Account {
        &self.accounts[usize::from(owner.is_pool())][owner.index()]
    }

    pub(super) fn account_mut(&mut self, owner: Owner) -> &mut Account {
        &mut self.accounts[usize::from(owner.is_pool())][owner.index()]
    }

    /// Closed ones too, which may still have blocks for the sweep.
    pub fn accounts(&self) -> impl Iterator<Item = (Owner, &Account)> {
        [false, true].into_iter().zip(&self.accounts).flat_map(|(is_pool, accounts)| {
            accounts.iter().enumerate().map(move |(index, account)| (Owner::new(is_pool, index), account))
        })
    }

    pub fn plane(&self, holder: Holder) -> &Plane {
        &self.account(holder.owner()).planes[holder.plane()]
    }

    pub(super) fn plane_mut(&mut self, holder: Holder) -> &mut Plane {
        &mut self.account_mut(holder.owner()).planes[holder.plane()]
    }

    /// The holder must be a worker's.
    #[inline]
    pub fn is_shown_on_device(&self, holder: Holder) -> bool {
        match holder.plane() {
            plane @ ..64 => bits::has(self.device_planes[holder.owner().number()], plane),
            _ => self.plane(holder).shown == Some(Tier::Npu),
        }
    }

    pub(super) fn update_shown(&mut self, owner: Owner) {
        let Account { planes, away, .. } = self.account_mut(owner);
        let mut on_device = 0;
        for (at, plane) in (0..).zip(planes) {
            let location = plane
                .kind
                .location()
                .filter(|location| location.confirmed && !away.contains(&location.stream));
            plane.shown = location.map(|location| location.tier);
            on_device |= u64::from(plane.shown == Some(Tier::Npu)).unbounded_shl(at);
        }
        if !owner.is_pool() {
            self.device_planes.resize(self.accounts[0].len(), 0);
            self.device_planes[owner.index()] = on_device;
        }
    }

    /// The owner's plane of this kind, made if need be.
    pub fn holder(&mut self, owner: Owner, kind: PlaneKind) -> Holder {
        let plane = self.account(owner).find(kind).unwrap_or_else(|| {
            let account = self.account_mut(owner);
            let is_free = |plane: &Plane| plane.kind == PlaneKind::Retired && plane.blocks == 0;
            let free = account.planes.iter().position(is_free).unwrap_or(account.planes.len());
            assert!(free < Holder::PLANES, "an owner has too many planes");
            account.planes.resize_with(account.planes.len().max(free + 1), Plane::default);
            account.planes[free].kind = kind;
            self.update_shown(owner);
            free
        });
        Holder::new(owner, plane)
    }

    /// Gives each of an owner's planes the kind that `change` says.
    pub fn recast(&mut self, owner: Owner, change: impl Fn(&Plane) -> PlaneKind) {
        let account = self.account_mut(owner);
        for plane in account.planes.iter_mut().filter(|plane| plane.kind != PlaneKind::Retired) {
            let kind = change(plane);
            if kind == plane.kind {
                continue;
            }
            if let PlaneKind::Remembered(why) = plane.kind {
                account.memories[why as usize] = Memory::default();
            }
            plane.kind = if plane.blocks == 0 { PlaneKind::Retired } else { kind };
            plane.copies = Copies::default();
        }
        self.update_shown(owner);
        let account = self.account(owner);
        let stale =
            (0..account.planes.len()).filter(|&at| account.planes[at].blocks > 0 && account.is_stale(at));
        if account.planes.len() > CROWDED_PLANES && stale.count() > CROWDED_PLANES {
            for run in 0..self.tree.run_bound() {
                self.sweep(run);
            }
            let emptied = self.account_mut(owner).planes.iter_mut().filter(|plane| plane.blocks == 0);
            emptied.filter(|plane| plane.shown.is_none()).for_each(|plane| plane.kind = PlaneKind::Retired);
        }
    }

    pub fn set_away(&mut self, owner: Owner, stream: StreamId, away: bool) {
        let account = self.account_mut(owner);
        account.away.retain(|&other| other != stream);
        account.away.extend(away.then_some(stream));
        self.update_shown(owner);
    }
}
