//! All three encodings of a query. What a general parser reads, ours must read alike.
#![no_main]

use kvconductor_core::wire::{Request, RequestDecoder};
use kvconductor_core::{Config, Prompt};
use kvconductor_fuzz::mutated;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Body {
    model: String,
    token_ids: Vec<i64>,
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (choice, input) = input;
    let sample = Body { model: "m".into(), token_ids: (0..80).map(|at| 7_i64.pow(at % 10)).collect() };
    let (content_type, body, expected): (&[u8], _, Option<Body>) = match choice % 3 {
        0 => {
            let body = mutated(&serde_json::to_vec(&sample).unwrap(), input);
            let expected = serde_json::from_slice(&body).ok().filter(|_| body.trim_ascii().starts_with(b"{"));
            (b"application/json", body, expected)
        }
        1 => {
            let body = mutated(&rmp_serde::to_vec_named(&sample).unwrap(), input);
            let is_canonical = |read: &Body| rmp_serde::to_vec_named(read).unwrap() == body;
            let expected = rmp_serde::from_slice(&body).ok().filter(is_canonical);
            (b"application/msgpack", body, expected)
        }
        _ => (b"application/octet-stream", input.to_vec(), None),
    };
    let request = Request { by_hash: choice >= 192, content_type, query_string: input, accept: input };
    let mut decoder = RequestDecoder::default();
    let decoded = decoder.decode(&request, &body, &Config::default());
    if let Some(expected) = expected.filter(|_| !request.by_hash) {
        let Prompt::Tokens(tokens) = decoded.unwrap().prompt else { panic!("tokens were asked for") };
        assert!(tokens.iter().copied().eq(expected.token_ids.iter().map(|&token| token as u32)));
    }
});
