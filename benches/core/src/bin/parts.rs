//! The core's hand-written parts beside the libraries that they replace.
//!
//! `cargo run --release --bin parts` prints the figures in `docs/architecture.md`.

#![expect(dead_code, reason = "the table is private to the core, so its files are compiled again here")]

#[path = "../../../../rust/core/src/bits.rs"]
mod bits;
#[path = "../../../../rust/core/src/prefetch.rs"]
mod prefetch;
#[path = "../../../../rust/core/src/tree/shard.rs"]
mod shard;
#[path = "../../../../rust/core/src/tree/table.rs"]
mod table;

use std::hint::black_box;
use std::time::{Duration, Instant};

use kvconductor_core::Config;
use kvconductor_core::wire::{Request, RequestDecoder};
use serde::{Deserialize, Serialize};

use crate::table::{Key, Table};

/// As many hashes as 128 workers hold and remember, entered and removed a run at a time.
const HELD: u32 = 2_621_440;
const RUN: u32 = 64;
const TOKENS: u32 = 15_000;

#[derive(Serialize, Deserialize)]
struct Query {
    model: String,
    token_ids: Vec<u32>,
}

fn hash(number: u32) -> u64 {
    (u64::from(number) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// Prints the time to enter a hash and later remove it, and the longest that one step took.
fn churn(name: &str, mut step: impl FnMut(u32, Option<u32>)) {
    let (start, mut longest) = (Instant::now(), Duration::ZERO);
    for first in (0..4 * HELD).step_by(RUN as usize) {
        let began = Instant::now();
        step(first, first.checked_sub(HELD));
        longest = longest.max(began.elapsed());
    }
    println!("{name}: {:?} a hash, longest pause {longest:.1?}", start.elapsed() / (4 * HELD));
}

fn decode(name: &str, mut once: impl FnMut()) {
    let mut times = [(); 1001].map(|()| {
        let start = Instant::now();
        once();
        start.elapsed()
    });
    times.sort_unstable();
    println!("{name}: {:.1?} for {TOKENS} tokens", times[times.len() / 2]);
}

fn main() {
    let (mut table, key) = (Table::default(), |number| Key::new(hash(number), 0));
    churn("Table", |new, old| {
        let [new, old] = [new..new + RUN, old.map_or(0..0, |old| old..old + RUN)];
        new.clone().chain(old.clone()).for_each(|number| table.prefetch(key(number)));
        new.clone().for_each(|number| table.prefetch_entry(key(number), true));
        new.for_each(|number| assert!(table.insert(key(number), number, |held| held == number)));
        old.for_each(|number| table.remove(key(number), number));
    });
    let mut map = hashbrown::HashMap::new();
    churn("hashbrown", |new, old| {
        (new..new + RUN).for_each(|number| assert!(map.insert(hash(number), number).is_none()));
        old.map_or(0..0, |old| old..old + RUN).for_each(|number| _ = map.remove(&hash(number)));
    });

    // Ids of every width, as in real text.
    let token_ids = (0..TOKENS).map(|at| (hash(at) % 151_643) as u32 >> ((hash(at) >> 40) % 12)).collect();
    let query = Query { model: "m".into(), token_ids };
    let json = serde_json::to_vec(&query).expect("plain data");
    let packed = rmp_serde::to_vec_named(&query).expect("plain data");
    let mut decoder = RequestDecoder::default();
    for (kind, body) in [("application/json", &json), ("application/msgpack", &packed)] {
        let request =
            Request { by_hash: false, content_type: kind.as_bytes(), query_string: b"", accept: b"" };
        decode(kind, || assert!(black_box(decoder.decode(&request, body, &Config::default())).is_ok()));
    }
    decode("serde_json", || assert!(black_box(serde_json::from_slice::<Query>(&json)).is_ok()));
    decode("rmp-serde", || assert!(black_box(rmp_serde::from_slice::<Query>(&packed)).is_ok()));
}
