//! Worked examples of the rule in `resume`. A block is one token, which is also its engine hash.

use super::*;
use crate::types::event::Store;
use crate::types::hash::{ContentHash, EngineHash};
use crate::types::query::{Prompt, Query};

const PROMPT: [u32; 9] = [1, 2, 3, 4, 5, 6, 7, 8, 9];
const FULL: (u8, Attention) = (0, Attention::Full);
const MAMBA: (u8, Attention) = (1, Attention::State);
/// It needs the last two blocks.
const WINDOW: (u8, Attention) = (1, Attention::Window(3));

struct Engine {
    index: ModelIndex,
    source: Source,
}

impl Engine {
    /// Its device has the first so many blocks of the prompt in full attention.
    fn new(blocks: usize) -> Self {
        let mut index = ModelIndex::new(Config::default());
        let owner = index.add_worker(1, "w", 0, 1).unwrap();
        let source = Source {
            owner,
            stream: StreamId(1),
            tier: Tier::Npu,
            complete: true,
            just_cleared: false,
            now: 1,
        };
        let mut engine = Self { index, source };
        let contents: Vec<_> = Shape::plain(1).hashes(&PROMPT[..blocks]).collect();
        engine.send(Tier::Npu, FULL, &PROMPT[..blocks], &contents);
        engine
    }

    fn send(
        &mut self,
        tier: Tier,
        (group, attention): (u8, Attention),
        blocks: &[u32],
        contents: &[ContentHash],
    ) {
        let medium = Some(Medium { tier, announces: false });
        let block_size = (tier == Tier::Npu).into();
        let store =
            Store { medium, group: Some(group), attention: Some(attention), block_size, ..Store::default() };
        let mut batch = Batch::default();
        batch.push_store(&hashes(blocks), contents, &store);
        self.apply(&batch);
    }

    /// Stores blocks by their hashes alone, as sparse groups and placeholders do.
    fn with(mut self, tier: Tier, group: (u8, Attention), blocks: &[u32]) -> Self {
        self.send(tier, group, blocks, &[]);
        self
    }

    fn evicting(mut self, blocks: &[u32]) -> Self {
        let mut batch = Batch::default();
        batch.push_remove(&hashes(blocks), &Remove::default());
        self.apply(&batch);
        self
    }

    fn giving_back(mut self) -> Self {
        self.index.configure(
            self.source.owner,
            Options { older_drafter: Some(true), ..Options::default() },
            None,
        );
        self
    }

    fn apply(&mut self, batch: &Batch) {
        self.index.learn(&self.source, batch);
        let [Event::Engine(event)] = &batch.events[..] else { unreachable!() };
        self.index.apply(&self.source, (event, &[]), batch, &mut Tally::default()).unwrap();
    }

    /// The engine's count for the first so many tokens as a whole prompt.
    fn predict(&self, tokens: usize) -> u64 {
        let query = Query { predict: true, ..Query::new("m", Prompt::Tokens(&PROMPT[..tokens])) };
        let contents = query.path(Shape::plain(1), &Config::default()).unwrap();
        let matches = self.index.find(&query, &[(Shape::plain(1), &contents)]);
        matches.get("w", 0).map_or(0, |found| found.matched_tokens)
    }
}

fn hashes(blocks: &[u32]) -> Vec<EngineHash> {
    blocks.iter().map(|&block| EngineHash(block.into())).collect()
}

#[test]
fn full_attention_needs_every_block_and_the_last_token_is_computed() {
    let engine = Engine::new(6);
    assert_eq!([9, 6, 1].map(|tokens| engine.predict(tokens)), [6, 5, 0]);
    assert_eq!(engine.evicting(&[3]).predict(9), 2);
}

#[test]
fn mamba_needs_the_state_at_the_position() {
    let engine = Engine::new(6).with(Tier::Npu, MAMBA, &[2, 5]);
    assert_eq!([9, 5, 2].map(|tokens| engine.predict(tokens)), [5, 2, 0]);
}

#[test]
fn a_window_needs_its_last_blocks() {
    assert_eq!(Engine::new(6).with(Tier::Npu, WINDOW, &[2, 3, 5]).predict(9), 3);
}

#[test]
fn an_older_drafter_needs_one_block_more_except_of_mamba() {
    assert_eq!(Engine::new(6).giving_back().predict(9), 5);
    assert_eq!(Engine::new(6).with(Tier::Npu, MAMBA, &[5, 6]).giving_back().predict(9), 5);
    assert_eq!(Engine::new(6).with(Tier::Npu, WINDOW, &[1, 2, 3, 5, 6]).giving_back().predict(9), 2);
}

#[test]
fn chunks_are_known_by_their_last_block_and_must_gain_a_whole_one() {
    let engine = Engine::new(7).with(Tier::Cpu, FULL, &[3, 6]).evicting(&[7, 6, 5]);
    assert_eq!(engine.predict(9), 4);
    let engine = engine.evicting(&[4, 3]);
    assert_eq!([9, 6, 5].map(|tokens| engine.predict(tokens)), [6, 6, 2]);
}

#[test]
fn a_connector_needs_the_state_on_its_own_tiers() {
    let engine =
        Engine::new(4).with(Tier::Npu, MAMBA, &[4]).with(Tier::Cpu, FULL, &[1, 2, 3, 4]).evicting(&[4]);
    assert_eq!(engine.predict(9), 0);
    assert_eq!(engine.with(Tier::Disk, MAMBA, &[4]).predict(9), 4);
}
