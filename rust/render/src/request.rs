//! A request's body, parsed once.

use minijinja::Value;

use crate::dialect;
use crate::error::{Error, Result};
use crate::field::Field;
use crate::json::{self, Fault, MAX_BYTES, MAX_DEPTH, MAX_VALUES};

pub struct Request {
    body: Value,
    pub model: Option<String>,
    pub stream: bool,
    pub previous_response_id: Option<String>,
}

impl Request {
    pub fn parse(json: &[u8]) -> Result<Self> {
        if json.len() > MAX_BYTES {
            return Err(Self::too_large());
        }
        // Python skips a byte order mark.
        let json = json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json);
        Self::new(json::parse(json, &mut { MAX_VALUES }).map_err(|fault| match fault {
            Fault::Syntax(error) => Error::Invalid(format!("body: not JSON: {error}")),
            Fault::TooDeep => Self::too_deep(),
            Fault::TooManyValues => Self::too_large(),
        })?)
    }

    /// Objects must be `Dict`s, and lists `Vec<Value>`s.
    pub fn new(body: Value) -> Result<Self> {
        let fields = Field::body(&body);
        fields.dict()?;
        Ok(Self {
            model: fields.get("model").str()?.map(str::to_owned),
            stream: fields.get("stream").flag()?.unwrap_or(false),
            previous_response_id: fields.get("previous_response_id").str()?.map(str::to_owned),
            body,
        })
    }

    pub fn too_large() -> Error {
        Error::Limit(format!("body: larger than {} MiB or {MAX_VALUES} values", MAX_BYTES >> 20))
    }

    pub fn too_deep() -> Error {
        Error::Limit(format!("body: nested deeper than {MAX_DEPTH} levels"))
    }

    pub fn include_usage(&self) -> bool {
        self.fields().get("stream_options").get("include_usage").flag() == Ok(Some(true))
    }

    pub fn cache_salt(&self) -> Result<Option<&str>> {
        self.name("cache_salt")
    }

    /// SGLang's other way to name an adapter.
    pub fn lora_path(&self) -> Result<Option<&str>> {
        self.name("lora_path")
    }

    /// SGLang's second salt.
    pub fn extra_key(&self) -> Result<Option<&str>> {
        self.name("extra_key")
    }

    /// Whether it holds a picture, a sound, a video, a file or an embedding.
    pub fn has_media(&self) -> bool {
        dialect::has_media(&self.fields())
    }

    pub(crate) fn fields(&self) -> Field<'_, '_> {
        Field::body(&self.body)
    }

    /// SGLang takes a list, with one name for each prompt of a batch. The first prompt is rendered.
    fn name(&self, key: &'static str) -> Result<Option<&str>> {
        let fields = self.fields();
        let field = fields.get(key);
        let first = field.items().ok().and_then(|mut items| items.next());
        Ok(first.unwrap_or(field).str()?.filter(|name| !name.is_empty()))
    }
}
