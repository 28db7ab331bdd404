//! The state of streams, registrations and models, for `/streams` and the metrics.

use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::{Index, MemberId, MemberRole};
use crate::model::{Holdings, Learned, ModelCounts, Tally};
use crate::types::event::StreamId;
use crate::types::hash::Shape;

#[derive(Debug, Serialize)]
pub struct StreamStatus {
    pub complete: bool,
    #[serde(flatten)]
    pub learned: Learned,
    #[serde(flatten)]
    pub shape: Shape,
    pub batches: u64,
    pub engine_events: u64,
    pub pool_events: u64,
    pub pool_joined_blocks: u64,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Debug, Serialize)]
pub struct MemberStatus {
    pub role: MemberRole,
    #[serde(flatten)]
    pub holdings: Holdings,
}

#[derive(Debug, Serialize)]
pub struct ModelStatus {
    pub model: String,
    pub tenant_id: String,
    pub queries: u64,
    pub salted_queries: u64,
    pub hit_queries: u64,
    #[serde(flatten)]
    pub index: ModelCounts,
}

impl Index {
    pub fn stream_status(&self, id: StreamId) -> Option<StreamStatus> {
        let directory = self.directory.lock();
        let stream = directory.streams.get(&id)?;
        let (member, counts) = (&directory.members[&stream.member], &stream.counts);
        let pool_joined_blocks = self.read_every_model(|index| index.joined_blocks(id)).into_iter().sum();
        let model = member.model();
        let index = model.index.read();
        Some(StreamStatus {
            complete: if counts.engine_events > 0 {
                stream.is_complete_for_engine()
            } else {
                !stream.has_gap.get()
            },
            learned: member.worker.map_or_default(|owner| index.learned(owner)),
            shape: member.worker.map_or(Shape::plain(member.spec.block_size), |owner| index.shape(owner)),
            batches: counts.batches,
            engine_events: counts.engine_events,
            pool_events: counts.pool_events,
            pool_joined_blocks,
            tally: counts.tally.clone(),
        })
    }

    pub fn member_status(&self, id: MemberId) -> Option<MemberStatus> {
        let directory = self.directory.lock();
        let member = directory.members.get(&id)?;
        let mut holdings = Holdings::default();
        member.model().index.read().add_holdings(&mut holdings, member.worker, &[]);
        self.read_every_model(|index| index.add_holdings(&mut holdings, None, &member.streams));
        Some(MemberStatus { role: member.spec.role, holdings })
    }

    /// Of the models that have a registration.
    pub fn model_status(&self) -> Vec<ModelStatus> {
        let registered =
            self.all_models().into_iter().filter(|(_, _, model)| model.members.load(Relaxed) > 0);
        let status = |(tenant_id, name, model): (_, _, std::sync::Arc<super::Model>)| ModelStatus {
            model: name,
            tenant_id,
            queries: model.queries.load(Relaxed),
            salted_queries: model.salted_queries.load(Relaxed),
            hit_queries: model.hit_queries.load(Relaxed),
            index: model.index.read().status(),
        };
        registered.map(status).collect()
    }

    fn read_every_model<T>(&self, mut read: impl FnMut(&crate::model::ModelIndex) -> T) -> Vec<T> {
        self.models
            .read()
            .values()
            .flat_map(|models| models.values())
            .map(|model| read(&model.index.read()))
            .collect()
    }
}
