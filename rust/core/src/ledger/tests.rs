//! Worked examples, on one worker and one prompt of three blocks.

use super::*;
use crate::types::event::Tier;

const STREAM: StreamId = StreamId(1);
const HASHES: [EngineHash; 3] = [EngineHash(11), EngineHash(12), EngineHash(13)];

fn on(tier: Tier) -> PlaneKind {
    PlaneKind::Cache(Location::new(STREAM, tier, None))
}

/// The prompt is on the worker's device.
fn prompt() -> (Ledger, Owner, Span) {
    let mut ledger = Ledger::default();
    let (owner, mut spans) = (ledger.open(false).unwrap(), Vec::new());
    assert!(ledger.place(None, (&HASHES, &[1, 2, 3].map(ContentHash)), Scope::SHARED, &mut spans).is_ok());
    let holder = ledger.holder(owner, on(Tier::Npu));
    ledger.add_copies(holder, spans[0], Some(1));
    (ledger, owner, spans[0])
}

fn shown(ledger: &Ledger, owner: Owner, tier: Tier) -> usize {
    ledger.account(owner).blocks(|plane| plane.shown == Some(tier))
}

#[test]
fn a_second_copy_needs_a_second_removal() {
    let (mut ledger, owner, span) = prompt();
    let holder = ledger.holder(owner, on(Tier::Npu));
    ledger.add_copies(holder, span.within(0b011), Some(1));

    assert_eq!(ledger.evict(owner, span, |_| true, Some(STREAM), 0), 0b111);
    assert_eq!(shown(&ledger, owner, Tier::Npu), 2);
    assert_eq!(ledger.evict(owner, span, |_| true, Some(STREAM), 0), 0b011);
    assert_eq!(shown(&ledger, owner, Tier::Npu), 0);
    assert!(ledger.counts_agree());
}

#[test]
fn only_the_first_block_loses_its_spare_copies() {
    let (mut ledger, owner, span) = prompt();
    let holder = ledger.holder(owner, on(Tier::Npu));
    ledger.add_copies(holder, span, Some(1));
    ledger.forget_first_block_copies(owner);
    ledger.evict(owner, span, |_| true, Some(STREAM), 0);
    assert_eq!(ledger.owner_holds(owner, span, |&kind| kind == on(Tier::Npu))[0].mask, 0b110);
}

#[test]
fn an_evicted_hash_is_known_until_it_is_forgotten() {
    let (mut ledger, owner, span) = prompt();
    ledger.evict(owner, span, |_| true, None, 7);
    assert_eq!(ledger.known_to(owner, HASHES[2]).map(|known| known.slot), Some(span.last()));
    assert_eq!(ledger.account(owner).memory(Remembered::Evicted).oldest(), Some(7));

    ledger.forget_oldest(owner, Remembered::Evicted);
    assert!(ledger.known_to(owner, HASHES[2]).is_none());
    assert!(ledger.tree().sizes().iter().all(|&(_, size)| size == 0));
}

#[test]
fn a_worker_knows_only_its_own_hashes() {
    let (mut ledger, ..) = prompt();
    let other = ledger.open(false).unwrap();
    assert!(ledger.known_to(other, HASHES[0]).is_none());
    assert!(ledger.agreed(HASHES[0], |_| true).is_some());
}

#[test]
fn planes_that_come_to_be_of_one_kind_are_merged_by_the_sweep() {
    let (mut ledger, owner, span) = prompt();
    let holder = ledger.holder(owner, on(Tier::Cpu));
    ledger.add(holder, span.within(0b110), 0);
    ledger.recast(owner, |_| on(Tier::Disk));
    assert_eq!((shown(&ledger, owner, Tier::Disk), ledger.account(owner).stale_blocks()), (5, 2));

    ledger.sweep(ledger.tree().run_of(span.lane));
    assert_eq!((shown(&ledger, owner, Tier::Disk), ledger.account(owner).stale_blocks()), (3, 0));
}

#[test]
fn a_closed_owner_vanishes_at_once_and_is_freed_by_the_sweep() {
    let (mut ledger, owner, span) = prompt();
    ledger.close(owner);
    assert!(ledger.agreed(HASHES[0], |_| true).is_none());
    assert_ne!(ledger.open(false), Some(owner));

    assert_eq!(ledger.sweep(ledger.tree().run_of(span.lane)), 3);
    assert_eq!(ledger.open(false), Some(owner));
}
