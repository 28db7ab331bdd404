//! A panic in one model's index empties that model, and marks every stream that fed it as incomplete.

use kvconductor_core::wire::PostedBatch;
use kvconductor_core::{Config, Index, MemberId, MemberRole, MemberSpec, Prompt, Query, StreamId, Tier};
use serde_json::{Value, json};

struct Fleet {
    index: Index,
    worker: MemberId,
    /// Two workers of the model "m", a pool of another model that holds blocks of "m", and a bystander.
    streams: [StreamId; 4],
}

impl Fleet {
    fn new() -> Self {
        let index = Index::new(Config::default());
        let joined = [
            ("a", "m", MemberRole::Worker),
            ("b", "m", MemberRole::Worker),
            ("pool", "other", MemberRole::CentralPool),
            ("c", "other", MemberRole::Worker),
        ]
        .map(|(instance, model, role)| {
            let (instance, model, tenant) = (instance.into(), model.into(), "default".into());
            let spec = MemberSpec { instance, rank: 0, model, tenant, block_size: 2, role };
            let member = index.add_member(spec).unwrap();
            (member, index.add_stream(member, "tcp://127.0.0.1:1", Tier::Npu))
        });
        let fleet = Self { index, worker: joined[0].0, streams: joined.map(|(_, stream)| stream) };
        for at in [0, 1, 3] {
            fleet.send(at, &json!(["BlockStored", [11], null, [1, 2], 2, null, "GPU"]));
        }
        fleet.send(
            2,
            &json!({"event_type": "stored", "seq_hashes": [11], "medium": "cpu", "model_name": "m"}),
        );
        assert_eq!((fleet.holders("m"), fleet.complete()), (2, [true; 4]));
        fleet
    }

    fn send(&self, at: usize, event: &Value) {
        let payload = rmp_serde::to_vec(&json!([0.0, [event], 0])).unwrap();
        self.index.ingest([(self.streams[at], &payload[..])], 1);
    }

    fn holders(&self, model: &str) -> usize {
        self.index.query(&Query::new(model, Prompt::Tokens(&[1, 2]))).unwrap().len()
    }

    fn complete(&self) -> [bool; 4] {
        self.streams.map(|stream| self.index.stream_status(stream).unwrap().complete)
    }

    fn assert_that_only_its_model_was_emptied(&self) {
        assert_eq!((self.holders("m"), self.holders("other")), (0, 1));
        assert_eq!(self.complete(), [false, false, false, true]);
        self.send(1, &json!(["BlockStored", [11], null, [1, 2], 2, null, "GPU"]));
        assert_eq!(self.holders("m"), 1);
    }
}

/// A store whose contents are gone, which the index reads out of bounds.
fn broken_batch() -> PostedBatch {
    let body =
        br#"{"instance_id": "a", "block_size": 2, "events": [{"block_hashes": [12], "token_ids": [3, 4]}]}"#;
    let mut posted = PostedBatch::decode(body, &Config::default()).unwrap();
    posted.by_rank.get_mut(&0).unwrap().contents.clear();
    posted
}

#[test]
fn a_panic_on_a_stream() {
    let fleet = Fleet::new();
    fleet.index.apply(&[(fleet.streams[0], broken_batch().by_rank[&0].clone())], 2);
    fleet.assert_that_only_its_model_was_emptied();
}

#[test]
fn a_panic_on_posted_events() {
    let fleet = Fleet::new();
    assert_eq!(fleet.index.apply_posted(&broken_batch(), &[(0, fleet.worker)].into(), 2), 0);
    fleet.assert_that_only_its_model_was_emptied();
}
