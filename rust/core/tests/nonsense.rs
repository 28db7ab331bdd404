//! Histories that no engine would send, with few names for many blocks: the index must stay sound.

use fastrand::Rng;
use kvconductor_core::{
    Config, Index, Mark, Match, MemberRole, MemberSpec, Prompt, Query, Skip, StreamId, Tier,
};
use serde_json::{Value, json};

const LIFETIME: u64 = 400;

fn config(rng: &mut Rng) -> Config {
    Config {
        pending_ttl: LIFETIME / 4,
        content_ttl: LIFETIME / 2,
        offload_ttl: LIFETIME,
        pool_ttl: LIFETIME,
        maintenance_interval: 50,
        max_waiting_hashes: rng.choice([20, 10_000]).unwrap(),
        max_pool_blocks: rng.choice([5, 10_000]).unwrap(),
        ..Config::default()
    }
}

fn join(index: &Index, name: &str, role: MemberRole) -> StreamId {
    let (model, tenant) = ("m".into(), "default".into());
    let member =
        index.add_member(MemberSpec { instance: name.into(), rank: 0, model, tenant, block_size: 1, role });
    index.add_stream(member.unwrap(), "tcp://127.0.0.1:1", Tier::Npu)
}

fn event(rng: &mut Rng, names: u64, is_pool: bool) -> Value {
    let length = if rng.u8(..20) == 0 { rng.u64(60..140) } else { rng.u64(1..5) };
    let first = rng.u64(..names);
    let mut hashes: Vec<_> =
        (first..first + length).map(|name| if rng.u8(..60) == 0 { rng.u64(..names) } else { name }).collect();
    let medium = rng.choice(["GPU", "GPU", "GPU", "CPU", "DISK", "cpu"]);
    let kind = rng.u8(..40);
    if kind < 12 && rng.bool() {
        hashes.reverse();
    }
    if is_pool {
        let action = ["removed", "stored", "stored", "cleared"][usize::from(kind / 13)];
        return json!({"event_type": action, "seq_hashes": hashes, "medium": medium, "backend_id": rng.choice(["127.0.0.1", "x"])});
    }
    let group = rng.choice([None, Some(0), Some(0), Some(0), Some(1)]).unwrap();
    let length = if rng.u8(..5) == 0 { 0 } else { hashes.len() };
    let tokens: Vec<_> = hashes.iter().map(|_| u8::from(rng.u8(..8) == 0)).take(length).collect();
    let parent = rng.choice([None, first.checked_sub(1), Some(rng.clone().u64(..names))]);
    match kind {
        ..12 => json!(["BlockRemoved", hashes, medium, group]),
        39 => json!(["AllBlocksCleared"]),
        _ => json!([
            "BlockStored",
            hashes,
            parent,
            tokens,
            1,
            null,
            medium,
            null,
            null,
            group,
            (group == Some(1)).then_some("mamba")
        ]),
    }
}

fn answers(index: &Index) -> Vec<(String, Match)> {
    let ask = |one: usize| {
        let tokens: Vec<u32> = (0..150).map(|at| (at == one).into()).collect();
        let matches = index.query(&Query::new("m", Prompt::Tokens(&tokens))).unwrap();
        matches.iter().map(|((name, _), found)| (name.to_owned(), *found)).collect::<Vec<_>>()
    };
    [0, 1, 2, 3, 5, 999].into_iter().flat_map(ask).collect()
}

#[test]
fn nothing_panics_snapshots_agree_and_everything_is_freed() {
    let mut hits = 0;
    for seed in 0..std::env::var("KVCONDUCTOR_TEST_SEEDS").map_or(150, |seeds| seeds.parse().unwrap()) {
        let rng = &mut Rng::with_seed(seed);
        let (index, names) = (Index::new(config(rng)), rng.choice([6, 30, 300]).unwrap());
        let workers = ["a", "b", "c"].map(|name| join(&index, name, MemberRole::Worker));
        let pool = join(&index, "pool", MemberRole::CentralPool);
        let streams = [&workers[..], &[pool]].concat();
        for now in 1..600 {
            let stream = *rng.choice(&streams).unwrap();
            match rng.u8(..100) {
                0 => index.mark(
                    stream,
                    rng.choice([Mark::Gap, Mark::Gap, Mark::Restarted, Mark::Away, Mark::Back]).unwrap(),
                    now,
                ),
                1..4 => index.maintain(now, || {}),
                4 => {
                    let restored = Index::new(*index.config());
                    restored.restore(&index.save(b"")).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                    assert_eq!(answers(&restored), answers(&index), "seed {seed}");
                    hits += answers(&index).len();
                }
                _ => {
                    let events: Vec<_> =
                        (0..rng.u8(1..4)).map(|_| event(rng, names, stream == pool)).collect();
                    index.ingest([(stream, &rmp_serde::to_vec(&json!([0, events, 0])).unwrap()[..])], now);
                }
            }
        }
        for &stream in &streams {
            let skipped = index.stream_status(stream).unwrap().tally.skipped;
            assert!(!skipped.contains_key(&Skip::InternalError), "seed {seed}");
            index.mark(stream, Mark::Restarted, 600);
        }
        (1..5).for_each(|round| index.maintain(600 + round * LIFETIME, || {}));
        let tables = &index.model_status()[0].index.tables;
        assert!(tables.values().all(|&entries| entries == 0), "seed {seed}: {tables:?}");
    }
    assert!(hits > 1000, "the histories must leave something to find, but left {hits}");
}
