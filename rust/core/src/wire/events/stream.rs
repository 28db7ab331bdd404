//! The payloads of engines' and pools' streams.

use super::engine_hashes;
use super::fields::{Arrays, Fields};
use crate::config::{Config, SLICE_BLOCKS};
use crate::types::event::{
    Attention, Batch, EngineEvent, Event, Medium, PoolAction, PoolEvent, Remove, Skip, Store, Tier, append,
    ownership,
};
use crate::types::hash::{ContentHash, EngineHash, Shape};
use crate::wire::codec::msgpack::{Fault, Item, Reader};

/// Most batches are small, and allocating their arrays would cost as much as filling them.
const SPARE_BATCHES: usize = 128;
const SPARE_ITEMS: usize = 400;
const SPARE_TOKENS: usize = 1 << 16;

pub struct BatchDecoder {
    config: Config,
    batch: Batch,
    spare: Vec<Batch>,
    arrays: Arrays,
    /// One EAGLE block's tokens.
    block: Vec<u32>,
}

impl BatchDecoder {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            batch: Batch::default(),
            spare: Vec::new(),
            arrays: Arrays::default(),
            block: Vec::new(),
        }
    }

    pub fn decode(&mut self, payload: &[u8]) -> Batch {
        self.batch = self.spare.pop().unwrap_or_default();
        let read = self.read_batch(&mut Reader::new(payload));
        let batch = std::mem::take(&mut self.batch);
        if read.is_ok() { batch } else { Batch { skipped: vec![Skip::UndecodableBatch], ..Batch::default() } }
    }

    /// Keeps the memory of the small ones for later batches.
    pub fn recycle(&mut self, batches: impl Iterator<Item = Batch>) {
        let small = batches.filter(|batch| batch.items() <= SPARE_ITEMS);
        self.spare.extend(small.take(SPARE_BATCHES - self.spare.len()).map(Batch::emptied));
        if self.arrays.tokens.capacity() + self.arrays.hashes.capacity() > SPARE_TOKENS {
            (self.arrays, self.block) = Default::default();
        }
    }

    fn read_batch(&mut self, reader: &mut Reader) -> Result<(), Fault> {
        // `[time, events, rank]`, `[time, rank, events]` or `{"events": events}`.
        match reader.item()? {
            Item::Array(count @ 2..) => {
                reader.skip(1)?;
                let rank_first = count > 2 && !matches!(reader.peek()?, Item::Array(_));
                reader.skip(rank_first.into())?;
                self.read_events(reader)
            }
            Item::Map(count) => {
                for _ in 0..count {
                    if reader.text()? == b"events" {
                        return self.read_events(reader);
                    }
                    reader.skip(1)?;
                }
                Err(Fault::WrongType)
            }
            _ => Err(Fault::WrongType),
        }
    }

    fn read_events(&mut self, reader: &mut Reader) -> Result<(), Fault> {
        let mut left = reader.array()?;
        while left > 0 {
            let start = reader.rest;
            let fields = Fields::read(reader, &mut self.arrays)?;
            left -= 1;
            let is_pool = fields.from_pool || matches!(fields.kind_name, b"stored" | b"removed" | b"cleared");
            if !is_pool && !fields.malformed && self.lists_hashes_alone(&fields) {
                let repeats = self.read_like_events(start, &fields, reader, left);
                self.batch.engine_events += repeats as u64;
                left -= repeats;
            }
            let added = if is_pool { self.add_pool_event(&fields) } else { self.add_engine_event(&fields) };
            self.batch.skipped.extend(added.err());
        }
        Ok(())
    }

    /// Whether the event is a removal or an offload's placeholder, and so says the same of each hash.
    fn lists_hashes_alone(&self, fields: &Fields) -> bool {
        let is_placeholder = || {
            self.arrays.tokens.is_empty()
                && fields.parent.is_none()
                && (fields.block_size, fields.lookaheads) == (0, 0)
        };
        fields.kind_name == b"BlockRemoved" || fields.kind_name == b"BlockStored" && is_placeholder()
    }

    /// vLLM sends each evicted block and each placeholder as an event of its own, so the next events mostly
    /// differ from this one in the hash alone. Adds their hashes to its own, and returns how many they were.
    fn read_like_events(&mut self, start: &[u8], fields: &Fields, reader: &mut Reader, most: usize) -> usize {
        let Some(list @ [0x91, 0xcf | 0xd3, ..]) = fields.hashes_at else { return 0 };
        if fields.medium.is_some_and(|medium| Medium::parse(medium).is_none()) {
            return 0;
        }
        let (event, hash_at) = (&start[..start.len() - reader.rest.len()], start.len() - list.len() + 1);
        let (before, after) = (&event[..hash_at], &event[hash_at + 9..]);
        let mut count = 0;
        while count < most.min(SLICE_BLOCKS)
            && let Some([0xcf | 0xd3, rest @ ..]) = reader.rest.strip_prefix(before)
            && let Some((hash, rest)) = rest.split_first_chunk()
            && let Some(rest) = rest.strip_prefix(after)
        {
            self.arrays.hashes.push(EngineHash(u64::from_be_bytes(*hash)));
            reader.rest = rest;
            count += 1;
        }
        count
    }

    fn add_engine_event(&mut self, fields: &Fields) -> Result<(), Skip> {
        let is_known = matches!(fields.kind_name, b"BlockStored" | b"BlockRemoved" | b"AllBlocksCleared");
        if !is_known {
            return Err(if fields.kind_name.is_empty() { Skip::Malformed } else { Skip::UnknownKind });
        }
        self.batch.engine_events += 1;
        if fields.malformed || fields.hashes_at.is_none() && fields.kind_name != b"AllBlocksCleared" {
            return Err(Skip::Malformed);
        }
        let medium = medium_of(fields)?;
        match fields.kind_name {
            b"BlockStored" => return self.add_store(fields, medium),
            b"BlockRemoved" => {
                let ownership = ownership(fields.ownership);
                self.add_removal(&Remove { hashes: 0..0, medium, group: fields.group, ownership });
            }
            _ => self.batch.events.push(Event::Engine(EngineEvent::Clear(medium))),
        }
        Ok(())
    }

    fn add_removal(&mut self, remove: &Remove) {
        for hashes in self.arrays.hashes.chunks(SLICE_BLOCKS) {
            match self.batch.events.last_mut() {
                Some(Event::Engine(EngineEvent::Remove(last)))
                    if (last.medium, last.group, last.ownership)
                        == (remove.medium, remove.group, remove.ownership)
                        && last.hashes.len() < SLICE_BLOCKS =>
                {
                    last.hashes.end = append(&mut self.batch.hashes, hashes).end;
                }
                _ => self.batch.push_remove(hashes, remove),
            }
        }
    }

    fn add_store(&mut self, fields: &Fields, medium: Option<Medium>) -> Result<(), Skip> {
        let Arrays { hashes, tokens, lookahead } = &self.arrays;
        if fields.lookaheads > 0 && (fields.lookaheads != hashes.len() || fields.pairs) {
            return Err(Skip::Malformed);
        }
        if fields.parent.is_some_and(|parent| hashes.contains(&parent)) {
            return Err(Skip::Cycle);
        }
        let positions = tokens.len() >> usize::from(fields.pairs);
        let block_size = match fields.block_size as usize {
            0 if !hashes.is_empty() && positions % hashes.len() == 0 => positions / hashes.len(),
            size => size,
        };
        let mut store = Store {
            contents: self.batch.contents.len()..self.batch.contents.len(),
            parent: fields.parent,
            medium,
            group: fields.group,
            attention: fields.attention.map(|kind| Attention::parse(kind, fields.window)),
            block_size: block_size as u32,
            eagle: fields.pairs,
            lookahead: lookahead.len() as u32,
            ownership: ownership(fields.ownership),
            as_array: fields.as_array,
            has_locality: fields.has_locality,
            ..Store::default()
        };
        // Sparse groups list fewer hashes than their tokens cover, and not which ones.
        if positions.checked_div(block_size) == Some(hashes.len()) {
            // LMCache names no group, and its chunks are cut once the engine's block size is at hand.
            if fields.group.is_none()
                && !fields.pairs
                && medium.is_some_and(|medium| medium.tier != Tier::Npu)
            {
                store.tokens = append(&mut self.batch.tokens, tokens);
            }
            self.hash_blocks(block_size, fields.pairs);
            store.contents.end = self.batch.contents.len();
            let contents = &mut self.batch.contents[store.contents.clone()];
            let salt = add_block_keys(contents, fields).map_err(|_| Skip::Malformed)?;
            if let Some(first) = contents.first_mut().filter(|_| self.config.identities) {
                let plain = *first;
                if fields.has_lora_id && fields.lora_name.is_empty() {
                    *first = first.unmatchable();
                }
                if fields.parent.is_none() {
                    *first = first.rooted(fields.lora_name, salt);
                    store.unrooted = (*first != plain).then_some(plain);
                }
                store.salted = !salt.is_empty();
            }
        }
        store.hashes = append(&mut self.batch.hashes, &self.arrays.hashes);
        self.batch.events.push(Event::Engine(EngineEvent::Store(store)));
        Ok(())
    }

    fn hash_blocks(&mut self, block_size: usize, pairs: bool) {
        let Arrays { hashes, tokens, lookahead } = &mut self.arrays;
        if !pairs {
            if !lookahead.is_empty() {
                tokens.truncate(hashes.len() * block_size);
                tokens.extend_from_slice(lookahead);
            }
            let shape = Shape { lookahead: lookahead.len() as u32, ..Shape::plain(block_size as u32) };
            return self.batch.contents.extend(shape.hashes(tokens));
        }
        for pairs in tokens.chunks_exact(2 * block_size) {
            self.block.clear();
            self.block.extend(pairs.iter().step_by(2).chain(pairs.last()));
            self.batch.contents.push(ContentHash::of(&self.block));
        }
    }

    fn add_pool_event(&mut self, fields: &Fields) -> Result<(), Skip> {
        self.batch.pool_events += 1;
        let spelled = if fields.pool_action.is_empty() { fields.kind_name } else { fields.pool_action };
        let action = match spelled {
            _ if fields.malformed => return Err(Skip::Malformed),
            b"stored" | b"Stored" | b"BlockStored" => PoolAction::Stored,
            b"removed" | b"Removed" | b"BlockRemoved" => PoolAction::Removed,
            b"cleared" | b"Cleared" | b"AllBlocksCleared" => PoolAction::Cleared,
            _ => return Err(Skip::UnknownKind),
        };
        let tier = medium_of(fields)?.map(|medium| medium.tier);
        if tier == Some(Tier::Npu) {
            return Err(Skip::PoolDeviceMedium);
        }
        let key = engine_hashes::key_form(fields.object_key).ok_or(Skip::DraftState)?;
        let hashes = &mut self.arrays.hashes;
        if hashes.is_empty() && action != PoolAction::Cleared {
            hashes.push(engine_hashes::from_object_key(fields.object_key).ok_or(Skip::NoHash)?);
        }
        if let Some(Event::Pool(last)) = self.batch.events.last_mut()
            && (last.action, last.tier, last.key, last.backend.as_bytes())
                == (action, tier, key, fields.backend)
            && (last.model.as_bytes(), last.tenant.as_bytes()) == (fields.model, fields.tenant)
            && last.hashes.len() < SLICE_BLOCKS
        {
            last.hashes.end = append(&mut self.batch.hashes, hashes).end;
            last.merged += 1;
            return Ok(());
        }
        let text = |bytes| str::from_utf8(bytes).map(Box::from).map_err(|_| Skip::Malformed);
        let (backend, model, tenant) = (text(fields.backend)?, text(fields.model)?, text(fields.tenant)?);
        let hashes = append(&mut self.batch.hashes, hashes);
        self.batch.events.push(Event::Pool(PoolEvent {
            action,
            hashes,
            tier,
            key,
            merged: 1,
            backend,
            model,
            tenant,
        }));
        Ok(())
    }
}

fn medium_of(fields: &Fields) -> Result<Option<Medium>, Skip> {
    fields.medium.map(|name| Medium::parse(name).ok_or(Skip::UnknownMedium)).transpose()
}

/// Folds each block's media into its content hash, as a query does. Returns the salt.
fn add_block_keys<'a>(contents: &mut [ContentHash], fields: &Fields<'a>) -> Result<&'a [u8], Fault> {
    let mut salt = fields.cache_salt;
    if let Some(mut keys) = fields.extra_keys {
        if keys.array()? != contents.len() {
            return Err(Fault::WrongType);
        }
        for (at, content) in contents.iter_mut().enumerate() {
            let may_have_salt = at == 0 && fields.parent.is_none();
            if let Some(found) = add_keys(content, &mut keys, fields, may_have_salt)? {
                salt = found;
            }
        }
    }
    Ok(salt)
}

/// A block's keys have no labels: the adapter's name, media, then the salt. Returns the salt.
fn add_keys<'a>(
    content: &mut ContentHash,
    keys: &mut Reader<'a>,
    fields: &Fields,
    may_have_salt: bool,
) -> Result<Option<&'a [u8]>, Fault> {
    let count = if keys.nil() { 0 } else { keys.array()? };
    let mut salt = None;
    for position in 0..count {
        let mut key = Reader::new(keys.skip(1)?);
        match key.item()? {
            Item::Text(name) if position == 0 && !name.is_empty() && name == fields.lora_name => {}
            Item::Text(text) if may_have_salt && position + 1 == count => salt = Some(text),
            Item::Text(id) => *content = content.with_media(id),
            Item::Array(2) if let (Ok(id), Ok(_)) = (key.text(), key.bits()) => {
                *content = content.with_media(id)
            }
            _ => *content = content.unmatchable(),
        }
    }
    Ok(salt)
}
