#![no_main]

use kvconductor_fuzz::{STREAMS, exercise, index, mutated, payload};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (index, payload) = (index(), mutated(&payload(), input));
    index.ingest(STREAMS.map(|stream| (stream, &payload[..])), 2);
    index.restore(&index.save(b"")).expect("whatever was ingested can be saved and restored");
    exercise(&index);
});
