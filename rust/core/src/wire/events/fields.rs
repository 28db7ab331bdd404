//! The fields of one event, read by key or by position.

use crate::types::event::MAX_GROUPS;
use crate::types::hash::EngineHash;
use crate::wire::codec::msgpack::{Fault, Item, Reader};

#[derive(Clone, Copy)]
enum Field {
    Type,
    BlockHashes,
    Parent,
    Tokens,
    BlockSize,
    LoraId,
    Medium,
    LoraName,
    /// vLLM's adapter name, or SGLang's map with the salt.
    LoraNameOrSalt,
    CacheSalt,
    ExtraKeys,
    Group,
    Kind,
    Window,
    Lookahead,
    Ownership,
    Locality,
    EventType,
    SeqHashes,
    ObjectKey,
    Backend,
    Model,
    Tenant,
}

const STORED: [Field; 11] = [
    Field::BlockHashes,
    Field::Parent,
    Field::Tokens,
    Field::BlockSize,
    Field::LoraId,
    Field::Medium,
    Field::LoraNameOrSalt,
    Field::ExtraKeys,
    Field::Group,
    Field::Kind,
    Field::Window,
];
const REMOVED: [Field; 3] = [Field::BlockHashes, Field::Medium, Field::Group];

impl Field {
    fn named(key: &[u8]) -> Option<Self> {
        Some(match key {
            b"type" => Self::Type,
            b"block_hashes" => Self::BlockHashes,
            b"parent_block_hash" => Self::Parent,
            b"token_ids" => Self::Tokens,
            b"block_size" => Self::BlockSize,
            b"lora_id" => Self::LoraId,
            b"medium" => Self::Medium,
            b"lora_name" => Self::LoraName,
            b"cache_salt" => Self::CacheSalt,
            b"extra_keys" => Self::ExtraKeys,
            b"group_idx" => Self::Group,
            b"kv_cache_spec_kind" => Self::Kind,
            b"kv_cache_spec_sliding_window" => Self::Window,
            b"lookahead_token_ids" => Self::Lookahead,
            b"ownership" => Self::Ownership,
            b"locality" => Self::Locality,
            b"event_type" => Self::EventType,
            b"seq_hashes" => Self::SeqHashes,
            b"object_key" => Self::ObjectKey,
            b"backend_id" => Self::Backend,
            b"model_name" => Self::Model,
            b"tenant_id" => Self::Tenant,
            _ => return None,
        })
    }
}

/// The arrays of an event, in buffers that are used again.
#[derive(Default)]
pub struct Arrays {
    pub hashes: Vec<EngineHash>,
    pub tokens: Vec<u32>,
    /// Of the last block. That of any other is the start of the next block.
    pub lookahead: Vec<u32>,
}

/// Empty text stands for an absent field.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts of the wire")]
pub struct Fields<'a> {
    pub kind_name: &'a [u8],
    /// The bytes from the value of `block_hashes` on.
    pub hashes_at: Option<&'a [u8]>,
    pub parent: Option<EngineHash>,
    /// The tokens came as overlapping pairs, and are kept flat: two for each position.
    pub pairs: bool,
    pub block_size: u32,
    pub has_lora_id: bool,
    pub medium: Option<&'a [u8]>,
    pub lora_name: &'a [u8],
    pub cache_salt: &'a [u8],
    pub extra_keys: Option<Reader<'a>>,
    pub group: Option<u8>,
    pub attention: Option<&'a [u8]>,
    pub window: Option<u32>,
    /// For how many blocks the event gives lookahead tokens.
    pub lookaheads: usize,
    pub ownership: &'a [u8],
    pub has_locality: bool,
    pub as_array: bool,
    /// It has a field that only pools send.
    pub from_pool: bool,
    pub pool_action: &'a [u8],
    pub object_key: &'a [u8],
    pub backend: &'a [u8],
    pub model: &'a [u8],
    pub tenant: &'a [u8],
    /// Some field has the wrong type.
    pub malformed: bool,
}

impl<'a> Fields<'a> {
    /// Reads a whole event, however malformed, unless the bytes are no MessagePack.
    pub fn read(reader: &mut Reader<'a>, arrays: &mut Arrays) -> Result<Self, Fault> {
        arrays.hashes.clear();
        arrays.tokens.clear();
        arrays.lookahead.clear();
        let mut fields = Self::default();
        match reader.item()? {
            Item::Map(count) => {
                for _ in 0..count {
                    let field = fields.or_skip(reader, |_, reader| reader.text())?.and_then(Field::named);
                    fields.read_value(field, reader, arrays)?;
                }
            }
            Item::Array(count @ 1..) => {
                fields.as_array = true;
                fields.read_value(Some(Field::Type), reader, arrays)?;
                let layout: &[Field] = match fields.kind_name {
                    b"BlockStored" => &STORED,
                    b"BlockRemoved" => &REMOVED,
                    _ => &[],
                };
                for position in 0..count - 1 {
                    fields.read_value(layout.get(position).copied(), reader, arrays)?;
                }
            }
            _ => fields.malformed = true,
        }
        Ok(fields)
    }

    /// Reads a value, or passes over it if it is not what `read` expects.
    #[inline]
    fn or_skip<T>(
        &mut self,
        reader: &mut Reader<'a>,
        read: impl FnOnce(&mut Self, &mut Reader<'a>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        let start = *reader;
        match read(self, reader) {
            Err(Fault::WrongType) => {
                *reader = start;
                reader.skip(1).map(|_| None)
            }
            result => result.map(Some),
        }
    }

    #[inline]
    fn read_value(
        &mut self,
        field: Option<Field>,
        reader: &mut Reader<'a>,
        arrays: &mut Arrays,
    ) -> Result<(), Fault> {
        if reader.nil() {
            return Ok(());
        }
        let Some(field) = field else { return reader.skip(1).map(drop) };
        self.malformed |= self.or_skip(reader, |fields, reader| fields.set(field, reader, arrays))?.is_none();
        Ok(())
    }

    fn set(&mut self, field: Field, reader: &mut Reader<'a>, arrays: &mut Arrays) -> Result<(), Fault> {
        self.from_pool |=
            matches!(field, Field::EventType | Field::SeqHashes | Field::ObjectKey | Field::Backend);
        match field {
            Field::Type => self.kind_name = reader.text()?,
            Field::BlockHashes | Field::SeqHashes => {
                self.hashes_at = Some(reader.rest);
                read_hashes(reader, &mut arrays.hashes)?;
            }
            Field::Parent => self.parent = Some(reader.hash()?),
            Field::Tokens => self.pairs = read_tokens(reader, &mut arrays.tokens)?,
            Field::BlockSize => self.block_size = reader.unsigned()?,
            Field::LoraId => self.has_lora_id = reader.bits().map(|_| true)?,
            Field::Medium => self.medium = Some(reader.text()?),
            Field::LoraNameOrSalt if matches!(reader.peek()?, Item::Map(_)) => {
                for _ in 0..reader.map()? {
                    let field = (reader.text()? == b"cache_salt").then_some(Field::CacheSalt);
                    self.read_value(field, reader, arrays)?;
                }
            }
            Field::LoraName | Field::LoraNameOrSalt => self.lora_name = reader.text()?,
            Field::CacheSalt => self.cache_salt = reader.text()?,
            Field::ExtraKeys => {
                let (start, count) = (*reader, reader.array()?);
                // Nearly always one nil for each block.
                match reader.rest.split_at_checked(count) {
                    Some((entries, rest)) if entries.iter().all(|&entry| entry == 0xc0) => reader.rest = rest,
                    _ => self.extra_keys = reader.skip(count).map(|_| Some(start))?,
                }
            }
            Field::Group => {
                self.group = Some(
                    Some(reader.unsigned()?).filter(|&group| group < MAX_GROUPS).ok_or(Fault::WrongType)?,
                )
            }
            Field::Kind => self.attention = Some(reader.text()?),
            Field::Window => self.window = Some(reader.unsigned()?),
            Field::Lookahead => {
                self.lookaheads = reader.array()?;
                if self.lookaheads > 0 {
                    reader.skip(self.lookaheads - 1)?;
                    arrays.lookahead.clear();
                    for _ in 0..reader.array()? {
                        arrays.lookahead.push(reader.bits()? as u32);
                    }
                }
            }
            Field::Ownership => self.ownership = reader.text()?,
            Field::Locality => self.has_locality = reader.text().map(|_| true)?,
            Field::EventType => self.pool_action = reader.text()?,
            Field::ObjectKey => self.object_key = reader.text()?,
            Field::Backend => self.backend = reader.text()?,
            Field::Model => self.model = reader.text()?,
            Field::Tenant => self.tenant = reader.text()?,
        }
        Ok(())
    }
}

/// Pools send the same hashes under two keys, which count once.
fn read_hashes(reader: &mut Reader, hashes: &mut Vec<EngineHash>) -> Result<(), Fault> {
    let earlier = hashes.len();
    for _ in 0..reader.array()? {
        hashes.push(reader.hash()?);
    }
    if earlier > 0 && hashes[..earlier] == hashes[earlier..] {
        hashes.truncate(earlier);
    }
    Ok(())
}

/// Returns whether they are pairs.
fn read_tokens(reader: &mut Reader, tokens: &mut Vec<u32>) -> Result<bool, Fault> {
    tokens.clear();
    let count = reader.array()?;
    if count == 0 || !matches!(reader.peek()?, Item::Array(_)) {
        return reader.tokens(count, tokens).map(|()| false);
    }
    for _ in 0..count {
        if reader.array()? != 2 {
            return Err(Fault::WrongType);
        }
        tokens.extend([reader.bits()? as u32, reader.bits()? as u32]);
    }
    Ok(true)
}
