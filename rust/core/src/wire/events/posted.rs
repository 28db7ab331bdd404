//! The body of `POST /events`, which is checked as a whole before any of it applies.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::engine_hashes;
use crate::config::Config;
use crate::error::Error;
use crate::types::event::{
    Attention, Batch, EngineEvent, Event, MAX_GROUPS, Medium, Remove, Store, ownership,
};
use crate::types::hash::{ContentHash, EngineHash, Shape, has_repeats};

/// MindIE-Motor's block size for a batch that names none.
const DEFAULT_BLOCK_SIZE: u32 = 128;

/// Each rank costs a batch here and a worker later, whatever its size in the body.
const MAX_RANKS: usize = 4096;

#[derive(Clone, Copy)]
struct Hash(u64);

/// By hand, because an untagged enum would buffer a wrong value, however large, before refusing it.
impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Spellings;

        impl Visitor<'_> for Spellings {
            type Value = Hash;

            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("a 64-bit integer, or a hash as text")
            }

            fn visit_u64<E>(self, bits: u64) -> Result<Hash, E> {
                Ok(Hash(bits))
            }

            fn visit_i64<E>(self, value: i64) -> Result<Hash, E> {
                Ok(Hash(value.cast_unsigned()))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Hash, E> {
                let hash = engine_hashes::from_text(text.as_bytes());
                hash.map(|hash| Hash(hash.0)).ok_or_else(|| E::custom("expected a decimal or hex hash"))
            }
        }

        from.deserialize_any(Spellings)
    }
}

/// Any 64-bit integer, of which the low half counts.
#[derive(Clone, Copy, Deserialize, bytemuck::NoUninit)]
#[serde(from = "i64")]
#[repr(transparent)]
struct Token(u32);

impl From<i64> for Token {
    fn from(id: i64) -> Self {
        Self(id as u32)
    }
}

#[derive(Deserialize)]
struct Block {
    block_hash: Hash,
    tokens_hash: Option<Hash>,
}

#[derive(Deserialize)]
struct PostedEvent {
    dp_rank: Option<u32>,
    event_type: Option<String>,
    r#type: Option<String>,
    legacy_type: Option<String>,
    blocks: Option<Vec<Block>>,
    parent_hash: Option<Hash>,
    parent_block_hash: Option<Hash>,
    token_ids: Option<Vec<Token>>,
    block_size: Option<u32>,
    block_hashes: Option<Vec<Hash>>,
    seq_hashes: Option<Vec<Hash>>,
    medium: Option<String>,
    lora_name: Option<String>,
    cache_salt: Option<String>,
    group_idx: Option<u8>,
    kv_cache_spec_kind: Option<String>,
    kv_cache_spec_sliding_window: Option<u32>,
    lookahead_token_ids: Option<Vec<Vec<Token>>>,
    ownership: Option<String>,
    data: Option<Box<PostedEvent>>,
}

#[derive(Deserialize)]
struct Body<'a> {
    instance_id: String,
    model_name: Option<String>,
    tenant_id: Option<String>,
    block_size: Option<u32>,
    /// Read afterwards, since the fields that events depend on may follow them.
    #[serde(borrow)]
    events: Option<&'a RawValue>,
}

/// Takes one event at a time, so that only their compact form is ever held.
struct EventReader<'a> {
    config: &'a Config,
    batch_size: Option<u32>,
    by_rank: BTreeMap<u32, Batch>,
    /// An event that is well formed and still wrong.
    refusal: Option<Error>,
}

impl<'de> Visitor<'de> for &mut EventReader<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        let mut index = 0;
        while let Some(event) = events.next_element::<PostedEvent>()? {
            if let Err(fault) = self.add(&mut event.flattened()) {
                self.refusal = Some(Error::Invalid(format!("events[{index}].{fault}")));
                return Err(de::Error::custom(fault));
            }
            index += 1;
        }
        Ok(())
    }
}

impl EventReader<'_> {
    fn read(config: &Config, batch_size: Option<u32>, events: &str) -> Result<BTreeMap<u32, Batch>, Error> {
        let new_reader = || EventReader { config, batch_size, by_rank: BTreeMap::new(), refusal: None };
        let json = || serde_json::Deserializer::from_str(events);
        let mut reader = new_reader();
        let Err(fault) = json().deserialize_seq(&mut reader) else { return Ok(reader.by_rank) };
        drop(reader.by_rank);
        // Tracking the path costs, so only events that have failed are read that way.
        Err(reader.refusal.unwrap_or_else(|| {
            let mut track = serde_path_to_error::Track::new();
            _ = serde_path_to_error::Deserializer::new(&mut json(), &mut track)
                .deserialize_seq(&mut new_reader());
            let path = track.path();
            let path = if path.iter().len() == 0 { String::new() } else { path.to_string() };
            // Its line and column count from the start of the list, and would mislead.
            let fault = fault.to_string();
            invalid_json(format!(
                "events{path}: {}",
                fault.rsplit_once(" at line ").map_or(&*fault, |(what, _)| what)
            ))
        }))
    }

    fn add(&mut self, event: &mut PostedEvent) -> Result<(), &'static str> {
        let batch = self.by_rank.entry(event.dp_rank.unwrap_or_default()).or_default();
        event.add_to(batch, self.batch_size, self.config)?;
        batch.engine_events += 1;
        if self.by_rank.len() > MAX_RANKS {
            Err("dp_rank: a body may name at most 4096 ranks")
        } else {
            Ok(())
        }
    }
}

fn invalid_json(fault: impl fmt::Display) -> Error {
    Error::field("invalid JSON request body", fault)
}

pub struct PostedBatch {
    pub instance_id: String,
    pub model_name: Option<String>,
    pub tenant_id: Option<String>,
    /// The size that its events use, else its own.
    pub block_size: u32,
    pub by_rank: BTreeMap<u32, Batch>,
}

impl PostedBatch {
    pub fn decode(body: &[u8], config: &Config) -> Result<Self, Error> {
        let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut reader = serde_json::Deserializer::from_slice(json);
        let body: Body = serde_path_to_error::deserialize(&mut reader).map_err(invalid_json)?;
        reader.end().map_err(invalid_json)?;
        config.check_name("instance_id", &body.instance_id)?;
        config.check_name("model_name", body.model_name.as_deref().unwrap_or_default())?;
        config.check_name("tenant_id", body.tenant_id.as_deref().unwrap_or_default())?;
        let batch_size = body.block_size.filter(|&size| size > 0);
        let by_rank = EventReader::read(config, batch_size, body.events.map_or("[]", RawValue::get))?;
        let used_size =
            by_rank.values().flat_map(Batch::stores).map(|store| store.block_size).find(|&size| size > 0);
        Ok(Self {
            block_size: used_size.or(batch_size).unwrap_or(DEFAULT_BLOCK_SIZE),
            instance_id: body.instance_id,
            model_name: body.model_name,
            tenant_id: body.tenant_id,
            by_rank,
        })
    }
}

impl PostedEvent {
    /// In the nested form the outer event may still give the rank, the medium and the type.
    fn flattened(mut self) -> Self {
        let Some(data) = self.data.take() else { return self };
        Self {
            dp_rank: data.dp_rank.or(self.dp_rank),
            medium: data.medium.or(self.medium),
            legacy_type: data.legacy_type.or(self.event_type).or(self.r#type).or(self.legacy_type),
            ..*data
        }
    }

    /// Takes the lists out of the event, since a copy would double what a large body costs.
    fn take_hashes(&mut self) -> Vec<EngineHash> {
        let [mut hashes, more] = [&mut self.seq_hashes, &mut self.block_hashes].map(|list| {
            list.take().unwrap_or_default().into_iter().map(|hash| EngineHash(hash.0)).collect::<Vec<_>>()
        });
        if hashes.is_empty() {
            return more;
        }
        if more != hashes {
            hashes.extend(more);
        }
        hashes
    }

    fn ownership(&self) -> u32 {
        ownership(self.ownership.as_deref().unwrap_or_default().as_bytes())
    }

    /// A fault begins with the name of its field.
    fn add_to(
        &mut self,
        batch: &mut Batch,
        batch_size: Option<u32>,
        config: &Config,
    ) -> Result<(), &'static str> {
        let medium = self
            .medium
            .as_ref()
            .map(|name| Medium::parse(name.as_bytes()).ok_or("medium: unknown medium"))
            .transpose()?;
        if self.group_idx.is_some_and(|group| group >= MAX_GROUPS) {
            return Err("group_idx: too large");
        }
        let has_blocks = self.blocks.as_ref().is_some_and(|blocks| !blocks.is_empty());
        let spelled = self.event_type.as_ref().or(self.r#type.as_ref()).or(self.legacy_type.as_ref());
        let kind = match spelled.map(|kind| kind.to_lowercase()) {
            Some(spelled) => {
                let kinds = ["removed", "stored", "cleared"];
                kinds
                    .into_iter()
                    .find(|kind| spelled.contains(kind))
                    .ok_or("event_type: expected stored, removed or cleared")?
            }
            None if has_blocks || self.token_ids.as_ref().is_some_and(|tokens| !tokens.is_empty()) => {
                "stored"
            }
            None if self.seq_hashes.iter().chain(&self.block_hashes).any(|list| !list.is_empty()) => {
                "removed"
            }
            None => return Err("event_type: missing, and the event has no hashes"),
        };
        match kind {
            "stored" => return self.add_store(batch, medium, batch_size, config),
            "removed" => {
                let mut hashes = self.take_hashes();
                hashes.extend(self.blocks.iter().flatten().map(|block| EngineHash(block.block_hash.0)));
                let remove =
                    Remove { hashes: 0..0, medium, group: self.group_idx, ownership: self.ownership() };
                batch.push_remove(&hashes, &remove);
            }
            _ => batch.events.push(Event::Engine(EngineEvent::Clear(medium))),
        }
        Ok(())
    }

    fn add_store(
        &mut self,
        batch: &mut Batch,
        medium: Option<Medium>,
        batch_size: Option<u32>,
        config: &Config,
    ) -> Result<(), &'static str> {
        let kind = self.kv_cache_spec_kind.as_ref();
        let mut store = Store {
            parent: self.parent_hash.or(self.parent_block_hash).map(|hash| EngineHash(hash.0)),
            medium,
            group: self.group_idx,
            attention: kind.map(|kind| Attention::parse(kind.as_bytes(), self.kv_cache_spec_sliding_window)),
            block_size: self.block_size.unwrap_or_default(),
            ownership: self.ownership(),
            ..Store::default()
        };
        let listed = [&self.seq_hashes, &self.block_hashes].map(|list| list.as_ref().map_or(0, Vec::len));
        if listed.iter().any(|&count| count > config.max_query_tokens) {
            return Err("block_hashes: more than max_query_tokens, so no query could match them");
        }
        let (hashes, mut contents) = self.blocks_of(&mut store, batch_size)?;
        if has_repeats(&hashes) || store.parent.is_some_and(|parent| hashes.contains(&parent)) {
            return Err("block_hashes: invalid block sequence, a block is its own ancestor");
        }
        if let Some(first) = contents.first_mut().filter(|_| config.identities && store.parent.is_none()) {
            let [name, salt] =
                [&self.lora_name, &self.cache_salt].map(|key| key.as_deref().unwrap_or_default().as_bytes());
            (*first, store.salted) = (first.rooted(name, salt), !salt.is_empty());
        }
        batch.push_store(&hashes, &contents, &store);
        Ok(())
    }

    fn blocks_of(
        &mut self,
        store: &mut Store,
        batch_size: Option<u32>,
    ) -> Result<(Vec<EngineHash>, Vec<ContentHash>), &'static str> {
        if let Some(blocks @ [_, ..]) = self.blocks.as_deref() {
            let pair =
                |block: &Block| Some((EngineHash(block.block_hash.0), ContentHash(block.tokens_hash?.0)));
            return blocks
                .iter()
                .map(pair)
                .collect::<Option<_>>()
                .ok_or("blocks: a stored block needs its tokens_hash");
        }
        let has_list = self.block_hashes.is_some() || self.seq_hashes.is_some();
        let mut hashes = self.take_hashes();
        let Some(tokens @ [_, ..]) = self.token_ids.as_deref() else {
            (store.tentative, store.block_size) = (true, 0);
            let contents = hashes.iter().map(|hash| ContentHash(hash.0)).collect();
            return Ok((hashes, contents));
        };
        if store.block_size == 0 {
            store.block_size = batch_size.ok_or("block_size: needed with token_ids")?;
        }
        if !has_list {
            return Err("block_hashes: needed with token_ids");
        }
        let mut tokens = Cow::Borrowed(bytemuck::cast_slice(tokens));
        if let Some(lookaheads @ [.., last]) = self.lookahead_token_ids.as_deref() {
            if lookaheads.len() != hashes.len() {
                return Err("lookahead_token_ids: needs one list for each hash");
            }
            // The lookahead of any other block is the start of the next.
            let tokens = tokens.to_mut();
            tokens.truncate(tokens.len() - tokens.len() % store.block_size as usize);
            tokens.extend_from_slice(bytemuck::cast_slice(last));
            store.lookahead = last.len() as u32;
        }
        let whole = Shape { lookahead: store.lookahead, ..Shape::plain(store.block_size) }.hashes(&tokens);
        if whole.len() != hashes.len()
            && store.attention.is_some_and(|attention| attention != Attention::Full)
        {
            return Ok((hashes, Vec::new()));
        }
        hashes.truncate(whole.len());
        let contents = whole.take(hashes.len()).collect();
        Ok((hashes, contents))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(events: &str) -> String {
        let body = format!(r#"{{"instance_id": "w", "events": {events}}}"#);
        PostedBatch::decode(body.as_bytes(), &Config::default()).err().expect("a refusal").to_string()
    }

    #[test]
    fn the_first_bad_event_is_named_and_later_ones_are_not_read() {
        let fault = refusal(r#"[{"type": "cleared"}, {}, {"block_hashes": 5}]"#);
        assert_eq!(fault, "events[1].event_type: missing, and the event has no hashes");
    }

    #[test]
    fn a_wrong_type_is_named_by_its_path() {
        let fault = refusal(r#"[{"type": "cleared"}, {"block_hashes": [1, [2]]}]"#);
        assert!(
            fault.starts_with("invalid JSON request body: events[1].block_hashes[1]: invalid type"),
            "{fault}"
        );
        assert!(refusal("7").starts_with("invalid JSON request body: events: invalid type"));
    }

    #[test]
    fn the_block_size_may_follow_the_events() {
        let body = br#"{"events": [{"block_hashes": [1], "token_ids": [7, 8]}], "block_size": 2, "instance_id": "w"}"#;
        assert_eq!(PostedBatch::decode(body, &Config::default()).unwrap().by_rank[&0].contents.len(), 1);
    }

    #[test]
    fn the_ranks_of_a_body_are_bounded() {
        let events: Vec<_> =
            (0..=MAX_RANKS).map(|rank| format!(r#"{{"type": "cleared", "dp_rank": {rank}}}"#)).collect();
        let fault = refusal(&format!("[{}]", events.join(",")));
        assert_eq!(fault, format!("events[{MAX_RANKS}].dp_rank: a body may name at most {MAX_RANKS} ranks"));
    }
}
