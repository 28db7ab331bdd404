//! What the fuzz targets share: an index with something in every table, and a way to exercise one.

use kvconductor_core::{Config, Index, MemberId, MemberRole, MemberSpec, Prompt, Query, StreamId, Tier};
use serde_json::json;

pub const WORKER: MemberId = MemberId(1);
/// Of two workers and a pool.
pub const STREAMS: [StreamId; 3] = [StreamId(2), StreamId(4), StreamId(6)];

/// A payload with every kind of event.
pub fn payload() -> Vec<u8> {
    let events = json!([
        ["BlockStored", [1, 2, 3], null, [1, 2, 3, 4, 5, 6], 2, null, "GPU", null, [null, [["image", 0]], null], 0, "full_attention"],
        ["BlockStored", [1], null, [1, 2], 2, null, "GPU"],
        ["BlockStored", [1], null, [1, 2, 3, 4], 2, null, "GPU", null, null, 1, "sliding_window", 2],
        ["BlockStored", [9], 8, [7, 8], 2, null, "cpu"],
        {"type": "BlockStored", "block_hashes": [1, "0x2"], "token_ids": [], "medium": "CPU"},
        ["BlockRemoved", [u64::MAX], "GPU", 0],
        ["BlockRemoved", [3], "GPU", 0],
        {"event_type": "stored", "seq_hashes": [1, 7], "backend_id": "127.0.0.1", "medium": "disk"},
        {"event_type": "removed", "object_key": "m@00000000000000000000000000000002", "backend_id": "x"},
    ]);
    rmp_serde::to_vec(&json!([0.5, events, 0])).unwrap()
}

pub fn index() -> Index {
    let index = Index::new(Config::default());
    for (instance, role) in
        [("a", MemberRole::Worker), ("b", MemberRole::Worker), ("pool", MemberRole::NodePool)]
    {
        let (model, tenant) = ("m".into(), "default".into());
        let member = index.add_member(MemberSpec {
            instance: instance.into(),
            rank: 0,
            model,
            tenant,
            block_size: 2,
            role,
        });
        let stream = index.add_stream(member.unwrap(), "tcp://127.0.0.1:1", Tier::Npu);
        index.ingest([(stream, &payload()[..])], 1);
    }
    index
}

/// Queries an index, and lets its lifetimes pass.
pub fn exercise(index: &Index) {
    let _ = index.query(&Query::new("m", Prompt::Tokens(&[1, 2, 3, 4, 5, 6, 7, 8])));
    index.model_status();
    index.maintain(1 << 40, || {});
}

/// The input as changes to a valid sample, if its first byte is odd; else the input itself.
pub fn mutated(sample: &[u8], input: &[u8]) -> Vec<u8> {
    let [mode, rest @ ..] = input else { return Vec::new() };
    if mode % 2 == 0 {
        return rest.to_vec();
    }
    let mut bytes = sample.to_vec();
    for &[high, low, byte] in rest.as_chunks().0 {
        bytes[usize::from(u16::from_be_bytes([high, low])) % sample.len()] = byte;
    }
    bytes
}
