//! Registrations and their streams come and go.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{Counts, Directory, Index, Member, MemberId, Model, Stream};
use crate::config::Time;
use crate::error::Error;
use crate::lower_tier::Reach;
use crate::model::{ModelIndex, Options};
use crate::tree::Owner;
use crate::types::event::{StreamId, Tier};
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
    pub(super) fn reach(&self, stream: &Stream) -> Reach {
        match self.spec.role {
            MemberRole::Worker => Reach::Member(stream.member.0),
            MemberRole::NodePool => Reach::Node(stream.host),
            MemberRole::CentralPool => Reach::Central,
        }
    }
}

impl Directory {
    /// Gives a member a worker in its model.
    fn add_worker(&self, id: MemberId, member: &Member) -> Result<Owner, Error> {
        let MemberSpec { instance, rank, block_size, .. } = &member.spec;
        let added = self.change(member.model(), |index| index.add_worker(id.0, instance, *rank, *block_size));
        let owner = added
            .ok()
            .flatten()
            .ok_or_else(|| Error::field("instance_id", "the model has too many workers"))?;
        member.model().workers.fetch_add(1, Relaxed);
        Ok(owner)
    }
}

impl Index {
    pub fn add_member(&self, spec: MemberSpec) -> Result<MemberId, Error> {
        if spec.block_size == 0 {
            return Err(Error::field("block_size", "must be at least 1"));
        }
        let mut directory = self.directory.lock();
        let id = MemberId(directory.next_id());
        let mut models = self.models.write();
        let model = models.entry(spec.tenant.clone()).or_default().entry(spec.model.clone());
        let model = model.or_insert_with(|| Model::new(ModelIndex::new(self.config))).clone();
        drop(models);
        let (options, streams) = Default::default();
        let mut member = Member { spec, options, worker: None, streams, model: Some(model.clone()) };
        if member.spec.role == MemberRole::Worker {
            member.worker = Some(directory.add_worker(id, &member)?);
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
        let model = member.model();
        if let Some(owner) = member.worker {
            _ = directory.change(model, |index| index.remove_worker(owner));
            model.workers.fetch_sub(1, Relaxed);
        }
        for &stream in &member.streams {
            directory.streams.remove(&stream);
            self.in_every_model(&directory, |index| index.remove_pools(stream));
        }
        model.members.fetch_sub(1, Relaxed);
    }

    /// `tier` is that of engine events that name none.
    pub fn add_stream(&self, member: MemberId, url: &str, tier: Tier) -> StreamId {
        let mut directory = self.directory.lock();
        let id = StreamId(directory.next_id());
        let Some(owner) = directory.members.get_mut(&member) else { return id };
        owner.streams.push(id);
        let (host, counts) = (Host::of_url(url), Counts::default());
        directory.streams.insert(
            id,
            Stream { member, host, tier, has_gap: false.into(), began_at_one: false, away: false, counts },
        );
        self.update(&directory, member);
        id
    }

    pub fn move_stream(&self, id: StreamId, url: &str) {
        let mut directory = self.directory.lock();
        if let Some(stream) = directory.streams.get_mut(&id) {
            stream.host = Host::of_url(url);
            let member = stream.member;
            self.update(&directory, member);
        }
    }

    pub fn remove_stream(&self, id: StreamId, now: Time) {
        let mut directory = self.directory.lock();
        let Some(stream) = directory.streams.remove(&id) else { return };
        let member = directory.members.get_mut(&stream.member).expect("a member outlives its streams");
        member.streams.retain(|&other| other != id);
        let member = &directory.members[&stream.member];
        if let Some(owner) = member.worker {
            _ = directory
                .change(member.model(), |index| index.forget(owner, id, stream.tier == Tier::Npu, now));
        }
        self.in_every_model(&directory, |index| index.remove_pools(id));
        self.update(&directory, stream.member);
    }

    /// Makes a worker of a central pool whose stream turns out to be an engine's.
    pub(super) fn promote(&self, directory: &mut Directory, id: MemberId) -> Result<(), Error> {
        let owner = directory.add_worker(id, &directory.members[&id])?;
        let member = directory.members.get_mut(&id).expect("a member outlives its streams");
        (member.worker, member.spec.role) = (Some(owner), MemberRole::Worker);
        self.update(directory, id);
        Ok(())
    }

    /// Brings the indexes in line with what the directory says of a member.
    fn update(&self, directory: &Directory, id: MemberId) {
        let member = &directory.members[&id];
        let streams = || member.streams.iter().map(|id| (*id, &directory.streams[id]));
        if let Some(owner) = member.worker {
            let host =
                streams().find(|(_, stream)| stream.tier == Tier::Npu).and_then(|(_, stream)| stream.host);
            _ = directory.change(member.model(), |index| {
                index.configure(owner, member.options, host);
                streams().for_each(|(id, stream)| index.set_away(owner, id, stream.away));
            });
        }
        self.in_every_model(directory, |index| {
            streams().for_each(|(id, stream)| index.pools.set_reach(id, member.reach(stream)))
        });
    }

    /// A pool's events may name any model.
    pub(super) fn in_every_model(&self, directory: &Directory, mut change: impl FnMut(&mut ModelIndex)) {
        for model in self.models.read().values().flat_map(|models| models.values()) {
            _ = directory.change(model, |index| change(index));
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
