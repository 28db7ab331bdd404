//! Text to token ids, a segment at a time, so that a follow-up turn encodes only its new text.
//!
//! A tokenizer first cuts its text at added tokens, such as `<|im_start|>`, and then treats each piece
//! alone. A *segment* is an added token with the piece after it. Encoding segments one by one therefore
//! gives the ids of the whole text. That a segment starts with its token matters: the library then sees
//! what the token strips, and that the piece does not open the text.

mod cache;
mod encoder;

use aho_corasick::{AhoCorasick, MatchKind};
use serde::Deserialize;

pub use self::cache::CacheStats;
use self::cache::SegmentCache;
use self::encoder::Encoder;
use crate::error::{Error, Result};

/// A longer piece is cut at the next line start, where the encoder allows it.
const LONG_PIECE_BYTES: usize = 4096;

/// What is read here of a `tokenizer.json`.
#[derive(Deserialize)]
struct Pipeline {
    added_tokens: Vec<AddedToken>,
    normalizer: serde_json::Value,
    pre_tokenizer: serde_json::Value,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: bool,
}

#[derive(Clone, Copy)]
struct Segment<'a> {
    text: &'a str,
    /// The added token that `text` starts with.
    token: Option<&'a AddedToken>,
}

pub struct Tokenizer {
    encoder: Encoder,
    /// The added tokens that are looked for in the text as it comes, before any normalizer.
    tokens: Vec<AddedToken>,
    /// Finds `tokens`. None if segments would not be exact.
    finder: Option<AhoCorasick>,
    cache: SegmentCache,
}

impl Tokenizer {
    /// `json` is a `tokenizer.json` whose added tokens have their true ids.
    pub fn new(json: &str, cache_bytes: usize) -> Result<Self> {
        let pipeline: Pipeline = serde_json::from_str(json).map_err(unusable)?;
        let encoder = Encoder::new(json, &pipeline)?;
        let mut tokens = pipeline.added_tokens;
        tokens.retain(|token| !token.normalized && !token.content.is_empty());

        // Whether these tokens match depends on text outside their segment.
        let looks_around = tokens.iter().any(|token| token.single_word)
            || tokens.iter().any(|token| token.lstrip || token.rstrip)
                && tokens.iter().any(|token| token.content.starts_with(char::is_whitespace));
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|token| &token.content))
            .map_err(unusable)?;
        let finder = (!looks_around).then_some(finder);
        Ok(Self { encoder, tokens, finder, cache: SegmentCache::new(cache_bytes) })
    }

    /// Appends the ids of `text`. Requests with different salts share no cache entry.
    pub fn encode(&self, text: &str, salt: &str, ids: &mut Vec<u32>) -> Result<()> {
        let Some(finder) = &self.finder else {
            return self.encoder.encode(Segment { text, token: None }, ids);
        };
        let (mut start, mut token_end, mut token) = (0, 0, None);
        for found in finder.find_iter(text) {
            let next = &self.tokens[found.pattern()];
            let piece = &text[token_end..found.start()];
            let end = token_end + if next.lstrip { piece.trim_end() } else { piece }.len();
            self.encode_in_parts(Segment { text: &text[start..end], token }, salt, ids)?;
            (start, token_end, token) = (end, found.end(), Some(next));
        }
        self.encode_in_parts(Segment { text: &text[start..], token }, salt, ids)
    }

    /// A token as the vocabulary spells it.
    pub fn spell(&self, id: u32) -> Option<String> {
        let added = self.tokens.iter().find(|token| token.id == id);
        added.map(|token| token.content.clone()).or_else(|| self.encoder.spell(id))
    }

    pub fn cache_stats(&self) -> CacheStats {
        self.cache.stats()
    }

    /// Text without added tokens, as in a completion, can grow at its end too.
    fn encode_in_parts(&self, mut segment: Segment, salt: &str, ids: &mut Vec<u32>) -> Result<()> {
        let starts_line = |pair: &[u8; 2]| pair[0] == b'\n' && pair[1].is_ascii_alphabetic();
        while self.encoder.breaks_at_line_starts()
            && let from = segment.token.map_or(0, |token| token.content.len()) + LONG_PIECE_BYTES
            && let Some(rest) = segment.text.as_bytes().get(from..)
            && let Some(newline) = rest.array_windows().position(starts_line)
        {
            let (text, rest) = segment.text.split_at(from + newline + 1);
            self.encode_cached(Segment { text, ..segment }, salt, ids)?;
            segment = Segment { text: rest, token: None };
        }
        self.encode_cached(segment, salt, ids)
    }

    fn encode_cached(&self, segment: Segment, salt: &str, ids: &mut Vec<u32>) -> Result<()> {
        self.cache.encode(segment.text, salt, ids, |ids| self.encoder.encode(segment, ids))
    }
}

fn unusable(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("tokenizer.json: {cause}"))
}
