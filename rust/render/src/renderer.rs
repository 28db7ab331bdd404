//! One model's renderer.

use serde::Deserialize;

use crate::dialect::{ContentFormat, Dialect, Engine, Route};
use crate::draft::{Content, Draft, Length, Truncation};
use crate::error::{Error, Result};
use crate::request::Request;
use crate::tokenizer::{CacheStats, Tokenizer};

/// What the model's files and the engine's flags say.
#[derive(Deserialize)]
pub struct Options {
    pub engine: Engine,
    /// The template, or why there is none.
    pub chat_template: std::result::Result<String, String>,
    /// The same for requests with tools.
    pub tool_template: std::result::Result<String, String>,
    pub content_format: ContentFormat,
    /// A JSON object of `bos_token` and its like.
    pub special_tokens: String,
    /// A JSON object of the engine's default template arguments.
    pub chat_template_kwargs: String,
    pub exclude_tools_when_tool_choice_none: bool,
    /// What `add_special_tokens` puts before and after a text.
    pub prefix_ids: Vec<u32>,
    pub suffix_ids: Vec<u32>,
    pub bos_id: Option<u32>,
    /// The context length in the model's files, which the engine's flags may override.
    pub native_context: Option<usize>,
    pub cache_bytes: usize,
}

pub struct Renderer {
    dialect: Dialect,
    tokenizer: Tokenizer,
    options: Options,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Rendered {
    pub ids: Vec<u32>,
    /// The request has more tokens after these.
    pub is_partial: bool,
}

impl Renderer {
    /// `tokenizer_json` has no post-processor, truncation or padding, and its added tokens have their true ids.
    pub fn new(tokenizer_json: &str, options: Options) -> Result<Self> {
        let tokenizer = Tokenizer::new(tokenizer_json, options.cache_bytes)?;
        Ok(Self { dialect: Dialect::new(&options)?, tokenizer, options })
    }

    /// `now` is in seconds since 1970, for templates that print the date.
    pub fn render(
        &self,
        request: &Request,
        route: Route,
        now: i64,
        max_model_len: Option<usize>,
    ) -> Result<Rendered> {
        let Draft { content, add_special_tokens, truncation, is_first_of_several } =
            self.dialect.draft(&request.fields(), route, now)?;
        let salt = request.cache_salt()?.unwrap_or_default();
        let encode = |text: &str| {
            let mut ids = Vec::with_capacity(text.len() / 3);
            self.tokenizer.encode(text, salt, &mut ids).map(|()| ids)
        };
        let Options { prefix_ids, suffix_ids, bos_id, .. } = &self.options;
        let (prefix, mut suffix): (&[_], &[_]) =
            if add_special_tokens { (prefix_ids, suffix_ids) } else { (&[], &[]) };

        let mut is_partial = is_first_of_several;
        let mut ids = match content {
            Content::Ids(ids) => ids,
            Content::Text(text) => encode(&text)?,
            Content::Continued { chat, answer } => {
                let answer = [prefix_ids.as_slice(), &encode(&answer)?, suffix_ids].concat();
                [&encode(&chat)?, answer.strip_prefix(bos_id.as_slice()).unwrap_or(&answer)].concat()
            }
            // How much is cut from the start depends on the size of the pictures.
            Content::BeforeMedia { text, .. }
                if text.is_empty() || truncation.is_some_and(|it| !it.keeps_start) =>
            {
                return Ok(Rendered { ids: Vec::new(), is_partial: true });
            }
            Content::BeforeMedia { text, endings } => {
                (is_partial, suffix) = (true, &[]);
                let mut ids = encode(&text)?;
                for ending in endings {
                    let longer = encode(&format!("{text}{ending}"))?;
                    ids.truncate(ids.iter().zip(&longer).take_while(|(left, right)| left == right).count());
                }
                ids
            }
        };
        if let Some(truncation) = truncation {
            self.truncate(&mut ids, prefix.len() + suffix.len(), truncation, max_model_len)?;
        }
        ids.splice(..0, prefix.iter().copied());
        ids.extend(suffix);
        Ok(Rendered { ids, is_partial })
    }

    /// What is tokenised, before special tokens and truncation. None if the request gives ids.
    pub fn text(&self, request: &Request, route: Route, now: i64) -> Result<Option<String>> {
        Ok(match self.dialect.draft(&request.fields(), route, now)?.content {
            Content::Ids(_) => None,
            Content::Text(text) | Content::BeforeMedia { text, .. } => Some(text),
            Content::Continued { chat, answer } => Some(chat + &answer),
        })
    }

    /// Why no chat can be rendered here, if none can.
    pub fn template_problem(&self) -> Option<String> {
        self.dialect.template_problem().map(Error::to_string)
    }

    pub fn spell(&self, id: u32) -> Option<String> {
        self.tokenizer.spell(id)
    }

    pub fn cache_stats(&self) -> CacheStats {
        self.tokenizer.cache_stats()
    }

    /// The special tokens count towards the length, and stay.
    fn truncate(
        &self,
        ids: &mut Vec<u32>,
        special: usize,
        truncation: Truncation,
        max_model_len: Option<usize>,
    ) -> Result<()> {
        let declined = |reason| Error::Declined(format!("truncate_prompt_tokens: {reason}"));
        let length = match (truncation.length, max_model_len) {
            (Length::Tokens(length), _) => length,
            (Length::Context { reserved }, Some(context)) => context.saturating_sub(reserved),
            (Length::Context { reserved }, None) => {
                let fits = self.options.native_context.is_some_and(|it| ids.len() + special + reserved <= it);
                return fits.ok_or_else(|| declined("the engine's max_model_len is not known"));
            }
        };
        let kept = length.checked_sub(special).ok_or_else(|| declined("fewer than the special tokens"))?;
        if truncation.keeps_start {
            ids.truncate(kept);
        } else {
            ids.drain(..ids.len().saturating_sub(kept));
        }
        Ok(())
    }
}
