#![no_main]

use kvconductor_core::wire::PostedBatch;
use kvconductor_fuzz::{WORKER, exercise, index, mutated};

const SAMPLE: &[u8] = br#"{"instance_id": "a", "block_size": 2, "events": [
    {"type": "stored", "block_hashes": [4, "0x5"], "parent_hash": 1, "token_ids": [1, 2, 3, 4], "block_size": 2},
    {"data": {"blocks": [{"block_hash": 2, "tokens_hash": 7}]}, "medium": "cpu", "dp_rank": 1},
    {"event_type": "stored", "seq_hashes": [3, 6], "cache_salt": "s", "group_idx": 1, "medium": "ssd"},
    {"block_hashes": [1]}, {"type": "cleared"}]}"#;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(batch) = PostedBatch::decode(&mutated(SAMPLE, input), &kvconductor_core::Config::default()) {
        let index = index();
        index.apply_posted(&batch, &batch.by_rank.keys().map(|&rank| (rank, WORKER)).collect(), 2);
        exercise(&index);
    }
});
