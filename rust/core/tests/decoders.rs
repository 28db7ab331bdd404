//! The hand-written integer decoders agree with `serde_json` and `rmp`.

use kvconductor_core::wire::{Request, RequestDecoder};
use kvconductor_core::{Config, Error, Prompt};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

fn decode(body: &[u8], content_type: &str, by_hash: bool, config: &Config) -> Result<Vec<u64>, Error> {
    let request = Request { by_hash, content_type: content_type.as_bytes(), query_string: b"", accept: b"" };
    Ok(match RequestDecoder::default().decode(&request, body, config)?.prompt {
        Prompt::Tokens(tokens) => tokens.iter().map(|&token| token.into()).collect(),
        Prompt::Hashes(hashes) => hashes.iter().map(|hash| hash.0).collect(),
    })
}

/// Mostly short numbers, so that long stretches take the fast path.
fn integers() -> impl Strategy<Value = Vec<i64>> {
    let any_width = (any::<i64>(), 0..64).prop_map(|(value, shift)| value >> shift);
    let digits = (0..100_000_000_i64, 0..8_u32).prop_map(|(value, cut)| value / 10_i64.pow(cut));
    prop::collection::vec(prop_oneof![60 => digits, 1 => any_width], 0..300)
}

/// Integers whose own bytes look like MessagePack's markers.
fn lookalikes() -> impl Strategy<Value = Vec<i64>> {
    let bytes = prop::collection::vec(prop::sample::select(&[0x01, 0xcc, 0xcd, 0xce, 0xcf][..]), 1..=4);
    prop::collection::vec(
        bytes.prop_map(|bytes| bytes.iter().fold(0, |value, byte| value << 8 | byte)),
        0..300,
    )
}

fn json(field: &str, values: &[i64], separator: &str) -> String {
    let items: Vec<_> = values.iter().map(i64::to_string).collect();
    format!(r#"{{"{field}": [{}], "other": [1,2,3], "model": "m"}}"#, items.join(separator))
}

fn low_words(values: &[i64]) -> Vec<u64> {
    values.iter().map(|&value| (value as u32).into()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(600) })]

    #[test]
    fn json_integers_are_read_with_any_spacing(values in integers(), separator in prop::sample::select(&[",", ", ", " ,", ",\r\n\t"][..])) {
        let config = Config::default();
        let tokens = decode(json("token_ids", &values, separator).as_bytes(), "", false, &config);
        prop_assert_eq!(tokens, Ok(low_words(&values)));
        let hashes = decode(json("block_hashes", &values, separator).as_bytes(), "", true, &config);
        prop_assert_eq!(hashes, Ok(values.iter().map(|value| value.cast_unsigned()).collect()));
    }

    #[test]
    fn a_changed_byte_is_judged_as_serde_json_judges_it(values in integers(), at: prop::sample::Index, byte in prop::sample::select(&b"0 ,.]e-+\"/:\xb1"[..])) {
        let mut body = json("token_ids", &values, ",").into_bytes();
        let array = 14..body.iter().position(|&byte| byte == b']').unwrap() + 1;
        body[array.start + at.index(array.len())] = byte;
        let bits = |number: &Value| number.as_u64().or_else(|| number.as_i64().map(i64::cast_unsigned));
        // serde_json reads -0 as a float.
        let text = String::from_utf8_lossy(&body).replace("-0,", "0,").replace("-0]", "0]");
        prop_assume!(text.len() >= body.len());
        let expected = serde_json::from_slice::<Value>(&body).ok().and_then(|value| {
            value["token_ids"].as_array()?.iter().map(|number| Some(bits(number)? & 0xffff_ffff)).collect::<Option<Vec<_>>>()
        });
        prop_assert_eq!(decode(&body, "", false, &Config::default()).ok(), expected);
    }

    #[test]
    fn msgpack_integers_are_read_at_any_width(values in prop_oneof![integers(), lookalikes()]) {
        let body = rmp_serde::to_vec(&("m", 16, &values)).unwrap();
        prop_assert_eq!(decode(&body, "application/msgpack", false, &Config::default()), Ok(low_words(&values)));
        prop_assert!(decode(&body[..body.len() - 1], "application/msgpack", false, &Config::default()).is_err());
    }

    #[test]
    fn the_token_limit_is_exact(values in integers(), max_query_tokens in 0..300_usize) {
        let config = Config { max_query_tokens, ..Config::default() };
        let refused = matches!(decode(json("token_ids", &values, ",").as_bytes(), "", false, &config), Err(Error::Limit { .. }));
        prop_assert_eq!(refused, values.len() > max_query_tokens);
    }
}
