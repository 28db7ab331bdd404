#![no_main]

use kvconductor_fuzz::{FEEDS, exercise, fleet, mutated, payload};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (fleet, payload) = (fleet(), mutated(&payload(), input));
    fleet.ingest(FEEDS.map(|feed| (feed, &payload[..])), 2);
    fleet.restore(&fleet.save(b"")).expect("whatever was ingested can be saved and restored");
    exercise(&fleet);
});
