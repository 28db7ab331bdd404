//! Registrations and their streams come and go.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{Counts, Directory, Feed, Fleet, Member, MemberId, Model};
use crate::config::Time;
use crate::error::Error;
use crate::lower_tier::Reach;
use crate::model::{Index, Options};
use crate::types::event::{FeedId, Tier};
use crate::types::host::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberRole {
    Worker,
    NodePool,
    CentralPool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberSpec {
    pub instance: String,
    pub rank: u32,
    pub model: String,
    pub tenant: String,
    pub block_size: u32,
    pub role: MemberRole,
}

impl Member {
    fn seat(&mut self, id: MemberId, model: &Model) -> Result<(), Error> {
        let MemberSpec { instance, rank, block_size, .. } = &self.spec;
        let owner = model.index.write().add_worker(id.0, instance, *rank, *block_size);
        self.worker =
            Some(owner.ok_or_else(|| Error::field("instance_id", "the model has too many workers"))?);
        self.spec.role = MemberRole::Worker;
        model.workers.fetch_add(1, Relaxed);
        Ok(())
    }

    pub(super) fn reach(&self, feed: &Feed) -> Reach {
        match self.spec.role {
            MemberRole::Worker => Reach::Member(feed.member.0),
            MemberRole::NodePool => Reach::Node(feed.host),
            MemberRole::CentralPool => Reach::Central,
        }
    }
}

impl Fleet {
    pub fn add_member(&self, spec: MemberSpec) -> Result<MemberId, Error> {
        if spec.block_size == 0 {
            return Err(Error::field("block_size", "must be at least 1"));
        }
        let mut directory = self.directory.lock();
        let id = MemberId(directory.next_id());
        let mut models = self.models.write();
        let model = models.entry(spec.tenant.clone()).or_default().entry(spec.model.clone());
        let model = model.or_insert_with(|| Model::new(Index::new(self.config))).clone();
        drop(models);
        let (options, feeds) = Default::default();
        let mut member = Member { spec, options, worker: None, feeds, model: model.clone().into() };
        if member.spec.role == MemberRole::Worker {
            member.seat(id, &model)?;
        }
        model.members.fetch_add(1, Relaxed);
        directory.members.insert(id, member);
        Ok(id)
    }

    pub fn set_options(&self, id: MemberId, options: Options) {
        let mut directory = self.directory.lock();
        if let Some(member) = directory.members.get_mut(&id) {
            member.options = options;
            self.update(&directory, id);
        }
    }

    pub fn remove_member(&self, id: MemberId) {
        let mut directory = self.directory.lock();
        let Some(member) = directory.members.remove(&id) else { return };
        let model = self.model_of(&member);
        if let Some(owner) = member.worker {
            model.index.write().remove_worker(owner);
            model.workers.fetch_sub(1, Relaxed);
        }
        for &feed in &member.feeds {
            directory.feeds.remove(&feed);
            self.in_every_model(|index| index.remove_pools(feed));
        }
        model.members.fetch_sub(1, Relaxed);
    }

    /// `tier` is that of engine events that name none.
    pub fn add_feed(&self, member: MemberId, url: &str, tier: Tier) -> FeedId {
        let mut directory = self.directory.lock();
        let id = FeedId(directory.next_id());
        let Some(owner) = directory.members.get_mut(&member) else { return id };
        owner.feeds.push(id);
        let (host, counts) = (Host::of_url(url), Counts::default());
        directory.feeds.insert(
            id,
            Feed { member, host, tier, has_gap: false, began_at_one: false, away: false, counts },
        );
        self.update(&directory, member);
        id
    }

    pub fn move_feed(&self, id: FeedId, url: &str) {
        let mut directory = self.directory.lock();
        if let Some(feed) = directory.feeds.get_mut(&id) {
            feed.host = Host::of_url(url);
            let member = feed.member;
            self.update(&directory, member);
        }
    }

    pub fn remove_feed(&self, id: FeedId, now: Time) {
        let mut directory = self.directory.lock();
        let Some(feed) = directory.feeds.remove(&id) else { return };
        let member = directory.members.get_mut(&feed.member).expect("a member outlives its feeds");
        member.feeds.retain(|&other| other != id);
        if let Some(owner) = member.worker {
            self.model_of(member).index.write().forget(owner, id, feed.tier == Tier::Npu, now);
        }
        self.in_every_model(|index| index.remove_pools(id));
        self.update(&directory, feed.member);
    }

    /// Makes a worker of a central pool whose stream turns out to be an engine's.
    pub(super) fn promote(&self, directory: &mut Directory, id: MemberId) -> Result<(), Error> {
        let member = directory.members.get_mut(&id).expect("a member outlives its feeds");
        member.seat(id, &self.model_of(member).clone())?;
        self.update(directory, id);
        Ok(())
    }

    /// Brings the indexes in line with what the directory says of a member.
    fn update(&self, directory: &Directory, id: MemberId) {
        let member = &directory.members[&id];
        let feeds = || member.feeds.iter().map(|id| (*id, &directory.feeds[id]));
        if let Some(owner) = member.worker {
            let model = self.model_of(member);
            let mut index = model.index.write();
            let host = feeds().find(|(_, feed)| feed.tier == Tier::Npu).and_then(|(_, feed)| feed.host);
            index.configure(owner, member.options, host);
            feeds().for_each(|(id, feed)| index.set_away(owner, id, feed.away));
        }
        self.in_every_model(|index| {
            feeds().for_each(|(id, feed)| index.pools.set_reach(id, member.reach(feed)))
        });
    }

    /// A pool's events may name any model.
    pub(super) fn in_every_model(&self, mut change: impl FnMut(&mut Index)) {
        for model in self.models.read().values().flat_map(|models| models.values()) {
            change(&mut model.index.write());
        }
    }

    /// A model without registrations stays while pools hold blocks of it, for the workers that come next.
    pub(super) fn drop_if_unused(&self, tenant: &str, name: &str) {
        let is_unused =
            |model: &Model| model.members.load(Relaxed) == 0 && model.index.read().pools.len() == 0;
        if let Some(_last_reference) = self.model(tenant, name).filter(|model| is_unused(model)) {
            self.models.write().retain(|owner, models| {
                models.retain(|other, _| (owner.as_str(), other.as_str()) != (tenant, name));
                !models.is_empty()
            });
        }
    }
}
