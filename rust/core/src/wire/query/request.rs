//! The bodies of the query routes: JSON, MessagePack, or packed words with a query string.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Format;
use crate::config::Config;
use crate::error::Error;
use crate::types::hash::ContentHash;
use crate::types::query::{DEFAULT_TENANT, Media, Prompt, Query};
use crate::wire::codec::json_ints;
use crate::wire::codec::msgpack::{Fault, Item, Reader};

/// What a request's head says.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub by_hash: bool,
    pub content_type: &'a [u8],
    pub query_string: &'a [u8],
    pub accept: &'a [u8],
}

impl Request<'_> {
    fn is_packed(&self) -> bool {
        is_type(self.content_type, "application/octet-stream")
    }

    /// That of the body; after packed words, the one that the client accepts.
    pub fn reply_format(&self) -> Format {
        let types = if self.is_packed() { self.accept } else { self.content_type };
        let is_msgpack =
            |name| is_type(name, "application/msgpack") || is_type(name, "application/x-msgpack");
        if types.split(|&byte| byte == b',').any(is_msgpack) { Format::MessagePack } else { Format::Json }
    }

    fn array_name(&self) -> &'static str {
        if self.by_hash { "block_hashes" } else { "token_ids" }
    }
}

fn is_type(header: &[u8], name: &str) -> bool {
    header
        .split(|&byte| byte == b';')
        .next()
        .is_some_and(|kind| kind.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CacheIdentity {
    schema_version: u64,
    adapter: Adapter,
    cache_salt: Option<Salt>,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields)]
enum Adapter {
    Base {},
    Lora { name: String },
}

/// Read so that a refusal does not quote it.
#[derive(Deserialize)]
#[serde(untagged, expecting = "cache_salt must be a string")]
enum Salt {
    Text(String),
}

/// All but the array.
#[derive(Default)]
struct Fields {
    model: Option<String>,
    tenant_id: Option<String>,
    block_size: Option<u32>,
    lora_name: Option<String>,
    cache_salt: Option<String>,
    media: Option<Vec<Media>>,
    cache_identity: Option<CacheIdentity>,
    in_tokens: Option<bool>,
    predict: Option<bool>,
    has_array: bool,
}

impl Fields {
    fn set<'de>(&mut self, key: &str, value: impl Deserializer<'de>) -> Result<(), Error> {
        fn read<'de, T: DeserializeOwned>(
            key: &str,
            value: impl Deserializer<'de>,
        ) -> Result<Option<T>, Error> {
            Option::deserialize(value).map_err(|fault| Error::field(key, fault))
        }
        match key {
            "model" => self.model = read(key, value)?,
            "tenant_id" => self.tenant_id = read(key, value)?,
            "block_size" => self.block_size = read(key, value)?,
            "lora_name" => self.lora_name = read(key, value)?,
            "cache_salt" => self.cache_salt = read(key, value)?.map(|Salt::Text(salt)| salt),
            "media" => self.media = read(key, value)?,
            "cache_identity" => self.cache_identity = read(key, value)?,
            "in_tokens" => self.in_tokens = read(key, value)?,
            "predict" => self.predict = read(key, value)?,
            _ => {}
        }
        Ok(())
    }

    /// Turns upstream's `cache_identity` into an adapter and a salt.
    fn merge_identity(&mut self) -> Result<(), Error> {
        let Some(CacheIdentity { schema_version, adapter, cache_salt }) = self.cache_identity.take() else {
            return Ok(());
        };
        let invalid =
            |fault: &str| Err(Error::Invalid(format!("invalid cache identity: cache_identity.{fault}")));
        if schema_version != 1 {
            return invalid("schema_version must be 1");
        }
        let name = if let Adapter::Lora { name } = adapter { Some(name) } else { None };
        let salt = cache_salt.map(|Salt::Text(salt)| salt);
        for (given, field, path, twin) in [
            (name, &mut self.lora_name, "adapter.name", "lora_name"),
            (salt, &mut self.cache_salt, "cache_salt", "cache_salt"),
        ] {
            if given.as_deref() == Some("") {
                return invalid(&format!("{path} is empty"));
            }
            if field.as_ref().is_some_and(|own| !own.is_empty()) && *field != given {
                return invalid(&format!("{path} contradicts {twin}"));
            }
            *field = given;
        }
        Ok(())
    }
}

/// Keeps its buffers from one request to the next.
#[derive(Default)]
pub struct RequestDecoder {
    fields: Fields,
    tokens: Vec<u32>,
    hashes: Vec<ContentHash>,
}

impl RequestDecoder {
    pub fn decode<'a>(
        &'a mut self,
        request: &Request,
        body: &'a [u8],
        config: &Config,
    ) -> Result<Query<'a>, Error> {
        self.fields = Fields::default();
        recycle(&mut self.tokens);
        recycle(&mut self.hashes);
        let in_body = |format: &str, error| match error {
            Error::Invalid(fault) => Error::Invalid(format!("invalid {format} request body: {fault}")),
            error => error,
        };
        let mut in_place = None;
        match request.reply_format() {
            _ if request.is_packed() => in_place = self.read_packed(request, body, config)?,
            Format::Json => self.read_json(request, body, config).map_err(|error| in_body("JSON", error))?,
            Format::MessagePack => {
                self.read_msgpack(request, body, config).map_err(|error| in_body("msgpack", error))?
            }
        }
        self.fields.merge_identity()?;
        let fields = &self.fields;
        let text = |field: &'a Option<String>| field.as_deref().unwrap_or_default();
        Ok(Query {
            model: text(&fields.model),
            tenant: fields.tenant_id.as_deref().unwrap_or(DEFAULT_TENANT),
            prompt: if request.by_hash {
                Prompt::Hashes(&self.hashes)
            } else {
                Prompt::Tokens(in_place.unwrap_or(&self.tokens))
            },
            block_size: fields.block_size.unwrap_or_default(),
            lora_name: text(&fields.lora_name),
            cache_salt: text(&fields.cache_salt),
            media: fields.media.as_deref().unwrap_or_default(),
            in_tokens: fields.in_tokens.unwrap_or_default(),
            predict: fields.predict.unwrap_or_default(),
        })
    }

    fn check_complete(&self, request: &Request) -> Result<(), Error> {
        let missing =
            [("model", self.fields.model.is_none()), (request.array_name(), !self.fields.has_array)];
        missing
            .into_iter()
            .find(|&(_, is_missing)| is_missing)
            .map_or(Ok(()), |(field, _)| Err(Error::field(field, "missing field")))
    }

    /// Returns the tokens if they can be hashed where they lie.
    fn read_packed<'a>(
        &mut self,
        request: &Request,
        body: &'a [u8],
        config: &Config,
    ) -> Result<Option<&'a [u32]>, Error> {
        for (key, text) in form_urlencoded::parse(request.query_string) {
            let value = match &*key {
                "block_size" | "media" | "cache_identity" | "in_tokens" | "predict" => {
                    serde_json::from_str(&text).map_err(|fault| Error::field(&key, fault))?
                }
                _ => Value::String(text.into()),
            };
            self.fields.set(&key, value)?;
        }
        self.fields.has_array = true;
        self.check_complete(request)?;
        let width = if request.by_hash { 8 } else { 4 };
        if !body.len().is_multiple_of(width) {
            return Err(Error::field(
                request.array_name(),
                format!("the body is not made of {width}-byte words"),
            ));
        }
        config.check_length(request.array_name(), body.len() / width)?;
        if request.by_hash {
            self.hashes.extend(body.as_chunks().0.iter().map(|&word| ContentHash(u64::from_le_bytes(word))));
            return Ok(None);
        }
        let aligned = bytemuck::try_cast_slice(body).ok();
        if aligned.is_none() {
            self.tokens.extend(body.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));
        }
        Ok(aligned)
    }

    fn read_json(&mut self, request: &Request, body: &[u8], config: &Config) -> Result<(), Error> {
        let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let expect = |at: usize, marks: &[u8]| {
            let at = json_ints::skip_space(json, at);
            let found = json
                .get(at)
                .filter(|mark| marks.contains(mark))
                .map(|&mark| (mark, json_ints::skip_space(json, at + 1)));
            found.ok_or_else(|| {
                Error::Invalid(format!("expected one of `{}` at byte {at}", marks.escape_ascii()))
            })
        };
        let (mut mark, mut at) = expect(0, b"{")?;
        if json.get(at) == Some(&b'}') {
            (mark, at) = expect(at, b"}")?;
        }
        while mark != b'}' {
            let (key, end): (String, _) = json_value(json, at, "a key")?;
            let start = expect(end, b":")?.1;
            let end = if key == request.array_name() {
                self.read_json_array(request, json, start, config)?
            } else {
                let (IgnoredAny, end) = json_value(json, start, &key)?;
                self.fields.set(&key, &mut serde_json::Deserializer::from_slice(&json[start..end]))?;
                end
            };
            (mark, at) = expect(end, b",}")?;
        }
        if at < json.len() {
            return Err(Error::Invalid(format!("trailing characters at byte {at}")));
        }
        self.check_complete(request)
    }

    fn read_json_array(
        &mut self,
        request: &Request,
        json: &[u8],
        at: usize,
        config: &Config,
    ) -> Result<usize, Error> {
        let (field, limit) = (request.array_name(), config.max_query_tokens);
        self.fields.has_array = true;
        let end = if request.by_hash {
            json_ints::read(json, at, &mut self.hashes, limit, ContentHash)
        } else {
            json_ints::read(json, at, &mut self.tokens, limit, |bits| bits as u32)
        };
        end.or_else(|fault| match fault {
            json_ints::Fault::NoArray => Err(Error::field(field, "expected an array of integers")),
            json_ints::Fault::Element(index) => Err(not_an_integer(field, index)),
            json_ints::Fault::TooLong => config.check_length(field, usize::MAX).map(|()| at),
        })
    }

    fn read_msgpack(&mut self, request: &Request, body: &[u8], config: &Config) -> Result<(), Error> {
        let broken = |_| Error::Invalid("expected a map with text keys, or an array, and all of it".into());
        let positions = ["model", "block_size", request.array_name(), "tenant_id", "cache_identity"];
        let reader = &mut Reader::new(body);
        let (count, is_map) = match reader.item().map_err(broken)? {
            Item::Map(count) => (count, true),
            Item::Array(count) => (count, false),
            _ => return Err(broken(Fault::WrongType)),
        };
        for position in 0..count {
            let key = if is_map {
                str::from_utf8(reader.text().map_err(broken)?).unwrap_or_default()
            } else {
                positions.get(position).copied().unwrap_or_default()
            };
            if key == request.array_name() {
                self.read_msgpack_array(request, reader, config)?;
            } else {
                self.fields
                    .set(key, &mut rmp_serde::Deserializer::from_read_ref(reader.skip(1).map_err(broken)?))?;
            }
        }
        if !reader.rest.is_empty() {
            return Err(Error::Invalid("trailing bytes".into()));
        }
        self.check_complete(request)
    }

    fn read_msgpack_array(
        &mut self,
        request: &Request,
        reader: &mut Reader,
        config: &Config,
    ) -> Result<(), Error> {
        let field = request.array_name();
        let wrong = |_| Error::field(field, "expected a whole array of integers");
        let count = reader.array().map_err(wrong)?;
        config.check_length(field, count)?;
        self.fields.has_array = true;
        self.tokens.clear();
        self.hashes.clear();
        if !request.by_hash {
            return reader.tokens(count, &mut self.tokens).map_err(wrong);
        }
        (0..count)
            .try_for_each(|_| reader.bits().map(|bits| self.hashes.push(ContentHash(bits))))
            .map_err(wrong)
    }
}

/// Keeps the buffer, but not at the size of one huge request.
fn recycle<T>(buffer: &mut Vec<T>) {
    buffer.clear();
    buffer.shrink_to(1 << 20);
}

fn not_an_integer(field: &str, index: usize) -> Error {
    Error::field(format!("{field}[{index}]"), "expected a 64-bit integer, then `,` or `]`")
}

/// The value that starts at `at`, and where it ends.
fn json_value<T: DeserializeOwned>(json: &[u8], at: usize, what: &str) -> Result<(T, usize), Error> {
    let mut values = serde_json::Deserializer::from_slice(&json[at..]).into_iter();
    match values.next() {
        Some(Ok(value)) => Ok((value, at + values.byte_offset())),
        _ => Err(Error::field(what, format!("malformed at byte {at}"))),
    }
}
