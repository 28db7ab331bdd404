//! A question about a prompt.

use std::borrow::Cow;

use serde::Deserialize;

use crate::config::Config;
use crate::error::Error;
use crate::types::hash::{ContentHash, Shape};

pub const DEFAULT_TENANT: &str = "default";

/// The tokens that an image or a sound stands on.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Media {
    pub id: String,
    pub offset: u32,
    pub length: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Prompt<'a> {
    Tokens(&'a [u32]),
    Hashes(&'a [ContentHash]),
}

#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    pub model: &'a str,
    pub tenant: &'a str,
    pub prompt: Prompt<'a>,
    /// The size in which a token query wants its ends; zero for each worker's own.
    pub block_size: u32,
    /// Empty for the base model.
    pub lora_name: &'a str,
    pub cache_salt: &'a str,
    pub media: &'a [Media],
    /// Whether a hash query's `matched_tokens` counts tokens rather than blocks.
    pub in_tokens: bool,
    /// Whether the tokens are the whole prompt, and the answer is the count that the engine will report.
    pub predict: bool,
}

/// Media may touch each block this often on average; more is no real prompt, and would cost without bound.
const MEDIA_PER_BLOCK: usize = 16;

impl<'a> Query<'a> {
    pub fn new(model: &'a str, prompt: Prompt<'a>) -> Self {
        Self {
            model,
            tenant: DEFAULT_TENANT,
            prompt,
            block_size: 0,
            lora_name: "",
            cache_salt: "",
            media: &[],
            in_tokens: false,
            predict: false,
        }
    }

    pub(crate) fn check(&self, config: &Config) -> Result<(), Error> {
        match self.prompt {
            Prompt::Tokens(tokens) => config.check_length("token_ids", tokens.len())?,
            Prompt::Hashes(hashes) => config.check_length("block_hashes", hashes.len())?,
        }
        config.check_name("model", self.model)?;
        config.check_name("tenant_id", self.tenant)?;
        config.check_name("lora_name", self.lora_name)?;
        config.check_name("cache_salt", self.cache_salt)?;
        self.media.iter().try_for_each(|media| config.check_name("media.id", &media.id))
    }

    /// The prompt as the tree knows it from workers of this shape.
    pub(crate) fn path(&self, shape: Shape, config: &Config) -> Result<Cow<'a, [ContentHash]>, Error> {
        let mut path = match self.prompt {
            Prompt::Tokens(tokens) => Cow::Owned(shape.hashes(tokens).collect()),
            // A caller's hashes do not cover the tokens after each block, so they say nothing of such blocks.
            Prompt::Hashes(_) if shape.overlap() > 0 => Cow::Borrowed(&[][..]),
            Prompt::Hashes(hashes) => Cow::Borrowed(hashes),
        };
        if !self.media.is_empty() {
            self.add_media(path.to_mut(), shape)?;
        }
        let has_identity = !(self.lora_name.is_empty() && self.cache_salt.is_empty());
        if config.identities && has_identity && !path.is_empty() {
            path.to_mut()[0] = path[0].rooted(self.lora_name.as_bytes(), self.cache_salt.as_bytes());
        }
        Ok(path)
    }

    /// The most tokens that an engine of this shape takes from its device.
    pub(crate) fn reusable_tokens(&self, shape: Shape) -> usize {
        match self.prompt {
            // It always computes the last token. With EAGLE, n tokens are n - 1 pairs.
            Prompt::Tokens(tokens) if self.predict => {
                tokens.len().saturating_sub(1 + usize::from(shape.eagle))
            }
            Prompt::Tokens(tokens) => tokens.len(),
            Prompt::Hashes(hashes) => {
                (hashes.len() * shape.block_size as usize).saturating_sub(self.predict.into())
            }
        }
    }

    fn add_media(&self, path: &mut [ContentHash], shape: Shape) -> Result<(), Error> {
        let block_size = shape.block_size as usize;
        let mut in_order: Vec<&Media> = self.media.iter().filter(|media| media.length > 0).collect();
        in_order.sort_by_key(|media| media.offset);
        let mut budget = MEDIA_PER_BLOCK * (path.len() + in_order.len());
        for media in in_order {
            let end = (media.offset as usize + media.length as usize).div_ceil(block_size).min(path.len());
            let first = media.offset.saturating_sub(shape.lookahead) as usize / block_size;
            let blocks = &mut path[first.min(end)..end];
            budget =
                budget.checked_sub(blocks.len()).ok_or_else(|| Error::field("media", "items overlap"))?;
            for block in blocks {
                *block = block.with_media(media.id.as_bytes());
            }
        }
        Ok(())
    }
}

impl Config {
    pub fn check_length(&self, field: &'static str, length: usize) -> Result<(), Error> {
        at_most(length, field, "max_query_tokens", self.max_query_tokens)
    }

    pub(crate) fn check_name(&self, field: &'static str, name: &str) -> Result<(), Error> {
        at_most(name.len(), field, "max_name_bytes", self.max_name_bytes)
    }
}

fn at_most(size: usize, field: &'static str, setting: &'static str, limit: usize) -> Result<(), Error> {
    if size > limit { Err(Error::Limit { field, setting, limit }) } else { Ok(()) }
}
