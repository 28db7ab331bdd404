//! The checksum is made right, so that the reader behind it is reached.
#![no_main]

use std::sync::LazyLock;

use kvconductor_core::{Config, Fleet, seal};
use kvconductor_fuzz::{FEEDS, exercise, fleet, mutated, payload};

static SAMPLE: LazyLock<Vec<u8>> = LazyLock::new(|| fleet().save(b"{}"));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut snapshot = mutated(&SAMPLE, input);
    seal(&mut snapshot);
    let fleet = Fleet::new(Config::default());
    if fleet.restore(&snapshot).is_ok() {
        let payload = payload();
        fleet.ingest(FEEDS.map(|feed| (feed, &payload[..])), 2);
        exercise(&fleet);
    }
});
