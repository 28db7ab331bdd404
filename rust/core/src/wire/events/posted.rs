//! The body of `POST /events`, which is checked as a whole before any of it applies.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::engine_hashes;
use crate::config::Config;
use crate::error::Error;
use crate::model::has_repeats;
use crate::types::event::{Attention, Batch, EngineEvent, Event, MAX_GROUPS, Medium, Remove, Store};
use crate::types::hash::{ContentHash, EngineHash, Shape};

/// Upstream's block size for a batch that names none.
const DEFAULT_BLOCK_SIZE: u32 = 128;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a 64-bit integer, or a hash as text")]
enum Spelling {
    Unsigned(u64),
    Signed(i64),
    Text(String),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Spelling")]
struct Hash(u64);

impl TryFrom<Spelling> for Hash {
    type Error = &'static str;

    fn try_from(spelling: Spelling) -> Result<Self, Self::Error> {
        match spelling {
            Spelling::Unsigned(bits) => Ok(Self(bits)),
            Spelling::Signed(value) => Ok(Self(value.cast_unsigned())),
            Spelling::Text(text) => engine_hashes::from_text(text.as_bytes())
                .map(|name| Self(name.0))
                .ok_or("expected a decimal or hex hash"),
        }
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
    token_ids: Option<Vec<i64>>,
    block_size: Option<u32>,
    block_hashes: Option<Vec<Hash>>,
    seq_hashes: Option<Vec<Hash>>,
    medium: Option<String>,
    lora_name: Option<String>,
    cache_salt: Option<String>,
    group_idx: Option<u8>,
    kv_cache_spec_kind: Option<String>,
    kv_cache_spec_sliding_window: Option<u32>,
    data: Option<Box<PostedEvent>>,
}

#[derive(Deserialize)]
struct Body {
    instance_id: String,
    model_name: Option<String>,
    tenant_id: Option<String>,
    block_size: Option<u32>,
    events: Option<Vec<PostedEvent>>,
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
        // Tracking the path costs, so only a body that has failed is read that way.
        let body: Body = serde_json::from_slice(json).map_err(|fault| {
            let traced =
                serde_path_to_error::deserialize::<_, Body>(&mut serde_json::Deserializer::from_slice(json));
            Error::Invalid(format!(
                "invalid JSON request body: {}",
                traced.err().map_or(fault.to_string(), |at| at.to_string())
            ))
        })?;
        config.check_name("instance_id", &body.instance_id)?;
        config.check_name("model_name", body.model_name.as_deref().unwrap_or_default())?;
        config.check_name("tenant_id", body.tenant_id.as_deref().unwrap_or_default())?;
        let batch_size = body.block_size.filter(|&size| size > 0);
        let mut by_rank: BTreeMap<u32, Batch> = BTreeMap::new();
        for (index, event) in body.events.into_iter().flatten().enumerate() {
            let event = event.flattened();
            let batch = by_rank.entry(event.dp_rank.unwrap_or_default()).or_default();
            event
                .add_to(batch, batch_size, config)
                .map_err(|fault| Error::Invalid(format!("events[{index}].{fault}")))?;
            batch.engine_events += 1;
        }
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

    fn names(&self) -> Vec<EngineHash> {
        let listed = [&self.seq_hashes, &self.block_hashes]
            .map(|list| list.iter().flatten().map(|hash| EngineHash(hash.0)));
        let [mut names, more]: [Vec<_>; 2] = listed.map(Iterator::collect);
        if more != names {
            names.extend(more);
        }
        names
    }

    /// A fault begins with the name of its field.
    fn add_to(
        &self,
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
        let blocks = self.blocks.as_deref().unwrap_or_default();
        let spelled = self.event_type.as_ref().or(self.r#type.as_ref()).or(self.legacy_type.as_ref());
        let kind = match spelled.map(|kind| kind.to_lowercase()) {
            Some(spelled) => {
                let kinds = ["removed", "stored", "cleared"];
                kinds
                    .into_iter()
                    .find(|kind| spelled.contains(kind))
                    .ok_or("event_type: expected stored, removed or cleared")?
            }
            None if !blocks.is_empty()
                || self.token_ids.as_ref().is_some_and(|tokens| !tokens.is_empty()) =>
            {
                "stored"
            }
            None if !self.names().is_empty() => "removed",
            None => return Err("event_type: missing, and the event has no hashes"),
        };
        match kind {
            "stored" => return self.add_store(batch, medium, batch_size, config),
            "removed" => {
                let mut names = self.names();
                names.extend(blocks.iter().map(|block| EngineHash(block.block_hash.0)));
                batch.push_remove(&names, &Remove { names: 0..0, medium, group: self.group_idx });
            }
            _ => batch.events.push(Event::Engine(EngineEvent::Clear(medium))),
        }
        Ok(())
    }

    fn add_store(
        &self,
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
            ..Store::default()
        };
        let (names, mut contents) = self.blocks_of(&mut store, batch_size)?;
        if has_repeats(&names) || store.parent.is_some_and(|parent| names.contains(&parent)) {
            return Err("block_hashes: invalid block sequence, a block is its own ancestor");
        }
        if let Some(first) = contents.first_mut().filter(|_| config.identities && store.parent.is_none()) {
            let [name, salt] =
                [&self.lora_name, &self.cache_salt].map(|key| key.as_deref().unwrap_or_default().as_bytes());
            (*first, store.salted) = (first.rooted(name, salt), !salt.is_empty());
        }
        batch.push_store(&names, &contents, &store);
        Ok(())
    }

    fn blocks_of(
        &self,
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
        let mut names = self.names();
        let Some(tokens @ [_, ..]) = self.token_ids.as_deref() else {
            (store.tentative, store.block_size) = (true, 0);
            let contents = names.iter().map(|name| ContentHash(name.0)).collect();
            return Ok((names, contents));
        };
        if store.block_size == 0 {
            store.block_size = batch_size.ok_or("block_size: needed with token_ids")?;
        }
        if self.block_hashes.is_none() && self.seq_hashes.is_none() {
            return Err("block_hashes: needed with token_ids");
        }
        let tokens: Vec<u32> = tokens.iter().map(|&token| token as u32).collect();
        let hashes = Shape::plain(store.block_size).hashes(&tokens);
        if hashes.len() != names.len()
            && store.attention.is_some_and(|attention| attention != Attention::Full)
        {
            return Ok((names, Vec::new()));
        }
        names.truncate(hashes.len());
        let contents = hashes.take(names.len()).collect();
        Ok((names, contents))
    }
}
