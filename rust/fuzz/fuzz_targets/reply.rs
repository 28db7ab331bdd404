#![no_main]

use std::sync::LazyLock;

use kvconductor_core::wire::{Format, decode_matches, encode_matches};
use kvconductor_core::{Prompt, Query};
use kvconductor_fuzz::{index, mutated};

static SAMPLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let matches = index().query(&Query::new("m", Prompt::Tokens(&[1, 2, 3, 4]))).unwrap();
    encode_matches(&matches, "default", Format::MessagePack)
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(matches) = decode_matches(&mutated(&SAMPLE, input)) {
        let again = decode_matches(&encode_matches(&matches, "t", Format::MessagePack)).unwrap();
        assert!(again.iter().eq(matches.iter()));
        serde_json::from_slice::<serde_json::Value>(&encode_matches(&matches, "t", Format::Json)).unwrap();
    }
});
