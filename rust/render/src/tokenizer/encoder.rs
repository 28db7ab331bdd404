//! The two libraries that encode a segment.

use std::borrow::Cow;

use fastokens::{Model, ModelConfig, Nfc, Split};
use serde::Deserialize;
use serde_json::json;
use tokenizers::EncodeOptions;

use super::{Pipeline, Segment, unusable};
use crate::error::{Error, Result};

pub enum Encoder {
    /// fastokens, for the byte-level pipelines of Llama 3, Qwen, GLM and their like. It is the faster
    /// on text that it has not seen.
    Scanner(Scanner),
    /// tokenizers, for every other pipeline.
    General(tokenizers::Tokenizer),
}

pub struct Scanner {
    model: Box<Model>,
    /// Holds the kind of pattern, whose type fastokens does not export. Its `Tokenizer` is not used,
    /// because that hands long texts to a thread pool.
    scan: Box<Scan>,
    is_nfc: bool,
    breaks_at_line_starts: bool,
}

type Scan = dyn Fn(&Model, &str, &mut Vec<u32>) -> bool + Send + Sync;

impl Encoder {
    pub fn new(json: &str, pipeline: &Pipeline) -> Result<Self> {
        match Scanner::new(json, pipeline) {
            Some(scanner) => Ok(Self::Scanner(scanner)),
            None => tokenizers::from_str(json).map(Self::General).map_err(unusable),
        }
    }

    pub fn encode(&self, segment: Segment, ids: &mut Vec<u32>) -> Result<()> {
        let is_encoded = match self {
            Self::Scanner(scanner) => {
                ids.extend(segment.token.map(|token| token.id));
                let piece = &segment.text[segment.token.map_or(0, |token| token.content.len())..];
                let piece = if scanner.is_nfc { Nfc.normalize(piece) } else { Cow::Borrowed(piece) };
                piece.is_empty() || (scanner.scan)(&scanner.model, &piece, ids)
            }
            Self::General(tokenizer) => {
                let mut options = EncodeOptions::default();
                options.add_special_tokens = false;
                let mut tokens = Vec::new();
                let result = tokenizer.encode_into(segment.text, &options, &mut tokens);
                ids.extend(tokens.iter().map(|token| token.id()));
                result.is_ok()
            }
        };
        // The libraries' messages quote the text.
        is_encoded.ok_or_else(|| Error::Declined("the tokenizer cannot encode this prompt".into()))
    }

    /// Whether text can be cut between a newline and an ASCII letter without changing its ids.
    pub fn breaks_at_line_starts(&self) -> bool {
        matches!(self, Self::Scanner(scanner) if scanner.breaks_at_line_starts)
    }

    pub fn spell(&self, id: u32) -> Option<String> {
        match self {
            Self::Scanner(scanner) => scanner.model.id_to_token(id).map(str::to_owned),
            Self::General(tokenizer) => tokenizer.id_to_token(id),
        }
    }
}

impl Scanner {
    fn new(json: &str, pipeline: &Pipeline) -> Option<Self> {
        #[derive(Deserialize)]
        struct File {
            model: ModelConfig,
        }

        let is_nfc = pipeline.normalizer["type"] == "NFC";
        let is_normalized = !pipeline.normalizer.is_null() && pipeline.normalizer["normalizers"] != json!([]);
        let [split, bytes] = pipeline.pre_tokenizer["pretokenizers"].as_array()?.as_slice() else {
            return None;
        };
        let is_plain = (is_nfc || !is_normalized)
            && split["type"] == "Split"
            && bytes["type"] == "ByteLevel"
            && bytes["add_prefix_space"] == false
            && bytes["use_regex"] == false
            && !pipeline
                .added_tokens
                .iter()
                .any(|token| token.single_word || token.lstrip || token.rstrip || token.normalized);
        if !is_plain {
            return None;
        }
        let pattern = &split["pattern"];
        let split = Split::from_config(pattern, split["behavior"].as_str()?, split["invert"].as_bool()?);
        let kind = split.ok()?.scan_kind()?;
        let model = Model::from_config(serde_json::from_str::<File>(json).ok()?.model).ok()?;

        // Where the vocabulary lacks a byte, fastokens fails and the engine drops the byte.
        let mut alphabet = ('!'..='~').chain('¡'..='¬').chain('®'..='Ń');
        let has_every_byte = alphabet.all(|letter| model.token_to_id(&letter.to_string()).is_some());
        (has_every_byte && model.supports_fused_byte_level()).then(|| Self {
            model: Box::new(model),
            scan: Box::new(move |model, text, ids| model.tokenize_scanned_segment(kind, text, ids).is_ok()),
            is_nfc,
            // With this alternative a word never takes in the newline before it, and white space that
            // ends in a newline is one word whatever follows.
            breaks_at_line_starts: pattern["Regex"]
                .as_str()
                .is_some_and(|regex| regex.contains(r"|\s*[\r\n]")),
        })
    }
}
