//! The checksum is made right, so that the reader behind it is reached.
#![no_main]

use std::sync::LazyLock;

use kvconductor_core::{Config, Index, seal};
use kvconductor_fuzz::{STREAMS, exercise, index, mutated, payload};

static SAMPLE: LazyLock<Vec<u8>> = LazyLock::new(|| index().save(b"{}"));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut snapshot = mutated(&SAMPLE, input);
    seal(&mut snapshot);
    let index = Index::new(Config::default());
    if index.restore(&snapshot).is_ok() {
        let payload = payload();
        index.ingest(STREAMS.map(|stream| (stream, &payload[..])), 2);
        exercise(&index);
    }
});
