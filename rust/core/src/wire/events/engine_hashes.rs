//! The spellings of an engine hash, each reduced to its last 64 bits.

use crate::types::event::{KeyForm, MAX_GROUPS};
use crate::types::hash::EngineHash;
use crate::wire::codec::msgpack::{Fault, Item, Reader};

const HEX_DIGITS: usize = 16;

impl Reader<'_> {
    #[inline]
    pub fn hash(&mut self) -> Result<EngineHash, Fault> {
        if let [0xcf | 0xd3, rest @ ..] = self.rest
            && let Some((word, rest)) = rest.split_first_chunk()
        {
            self.rest = rest;
            return Ok(EngineHash(u64::from_be_bytes(*word)));
        }
        match self.item()? {
            Item::Unsigned(value) => Ok(EngineHash(value)),
            Item::Negative(value) => Ok(EngineHash(value.cast_unsigned())),
            Item::Bytes(bytes) if !bytes.is_empty() => {
                let last = &bytes[bytes.len().saturating_sub(8)..];
                Ok(EngineHash(last.iter().fold(0, |hash, &byte| hash << 8 | u64::from(byte))))
            }
            Item::Text(text) => from_text(text).ok_or(Fault::WrongType),
            _ => Err(Fault::WrongType),
        }
    }
}

/// Hex, or decimal if it can be and has not the length of a hex word.
pub fn from_text(text: &[u8]) -> Option<EngineHash> {
    let text = str::from_utf8(text).ok()?.trim();
    if let Some(digits) = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        return from_hex(digits);
    }
    let decimal = || text.parse().or_else(|_| text.parse().map(i64::cast_unsigned)).ok().map(EngineHash);
    if text.len() == HEX_DIGITS || text.len() > "18446744073709551615".len() {
        from_hex(text).or_else(decimal)
    } else {
        decimal().or_else(|| from_hex(text))
    }
}

fn from_hex(digits: &str) -> Option<EngineHash> {
    let is_hex = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    let last = is_hex.then(|| &digits[digits.len().saturating_sub(HEX_DIGITS)..])?;
    u64::from_str_radix(last, 16).ok().map(EngineHash)
}

/// A connector's key has the hash as its longest hex field; where that stands differs between releases.
pub fn from_object_key(key: &[u8]) -> Option<EngineHash> {
    let key = str::from_utf8(key).ok()?;
    let fields = key.split('@').filter(|field| field.len() >= HEX_DIGITS && key.contains('@'));
    let longest =
        fields.filter_map(|field| Some((field.len(), from_hex(field)?))).max_by_key(|&(len, _)| len);
    longest.map(|(_, hash)| hash).or_else(|| from_text(key.as_bytes()))
}

/// None for the keys of a drafter's state, which carry a block's hash and hold none of its cache.
pub fn key_form(key: &[u8]) -> Option<KeyForm> {
    let mut form = KeyForm::default();
    for field in key.split(|&byte| byte == b'@') {
        if let Some(digits) = field.strip_prefix(b"group:") {
            form.group = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
            form.group = form.group.filter(|&group| group < MAX_GROUPS);
        } else if field.starts_with(b"dspark-prefix-") {
            return None;
        }
        // vLLM's MooncakeStoreConnector, and vllm-ascend's connector in layer-wise mode.
        form.from_start |= field.starts_with(b"tp_rank:") || field.starts_with(b"layer_id:");
    }
    Some(form)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_names_its_group_and_its_connector() {
        let form = |key: &str| key_form(key.as_bytes()).map(|form| (form.group, form.from_start));
        assert_eq!(form("m@tp_rank:0@pcp0@dcp0@layers:0-32@group:1@ff"), Some((Some(1), true)));
        assert_eq!(form("m@head_or_tp_rank:0@group:0@cache_role:kv@ff"), Some((Some(0), false)));
        assert_eq!(form("m@head_or_tp_rank:0@layer_id:3@ff"), Some((None, true)));
        assert_eq!(form("dspark-prefix-v1@m@group:0@ff"), None);
        assert_eq!(form(""), Some((None, false)));
    }

    #[test]
    fn text_is_decimal_only_where_it_cannot_be_a_hex_digest() {
        let hash = |text: &str| from_text(text.as_bytes()).map(|hash| hash.0);
        assert_eq!(hash(" 123 "), Some(123));
        assert_eq!(hash("-1"), Some(u64::MAX));
        assert_eq!(hash("18446744073709551615"), Some(u64::MAX));
        assert_eq!(hash("0x10"), Some(16));
        assert_eq!(hash("ff"), Some(255));
        assert_eq!(hash("1234567890123456"), Some(0x1234_5678_9012_3456));
        assert_eq!(hash(&format!("{:064}", 10)), Some(16));
        assert_eq!(hash("block"), None);
        assert_eq!(hash(""), None);
    }
}
