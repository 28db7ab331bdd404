//! A request after its template, and before the tokenizer.

use crate::error::Result;

/// Texts that stand in for a picture or a sound. They start as the engines' placeholders do.
const MARKERS: [&str; 2] = ["<kvconductor media>", "[kvconductor media]"];
/// How much of the text after a picture's place can change the tokens before it.
const LOOKAHEAD_BYTES: usize = 256;

pub struct Draft {
    pub content: Content,
    pub add_special_tokens: bool,
    pub truncation: Option<Truncation>,
    /// The request has further prompts.
    pub is_first_of_several: bool,
}

pub enum Content {
    Text(String),
    Ids(Vec<u32>),
    /// SGLang encodes an answer's given beginning apart from the chat before it.
    Continued {
        chat: String,
        answer: String,
    },
    /// The text before the first picture or sound, and the ways in which it may go on.
    BeforeMedia {
        text: String,
        endings: Vec<String>,
    },
}

#[derive(Clone, Copy)]
pub struct Truncation {
    pub length: Length,
    pub keeps_start: bool,
}

#[derive(Clone, Copy)]
pub enum Length {
    Tokens(usize),
    /// The model's context, less this many tokens.
    Context {
        reserved: usize,
    },
}

/// What a template is given in place of a picture or a sound.
#[derive(Clone, Copy)]
pub enum Media {
    /// What the engine gives a template that takes parts, such as `{"type": "image"}`.
    Part,
    Marker(&'static str),
}

impl From<Content> for Draft {
    fn from(content: Content) -> Self {
        Self { content, add_special_tokens: false, truncation: None, is_first_of_several: false }
    }
}

impl Content {
    /// For a prompt of which no token is known.
    pub fn unknown() -> Self {
        Self::BeforeMedia { text: String::new(), endings: Vec::new() }
    }

    /// Renders a chat twice, with different things for its media. What both texts start with comes before
    /// the first, even if the template moves pictures about or changes its system prompt for them.
    pub fn before_media(takes_parts: bool, render: impl Fn(Media) -> Result<String>) -> Result<Self> {
        let first = render(if takes_parts { Media::Part } else { Media::Marker(MARKERS[0]) })?;
        let second = render(Media::Marker(MARKERS[1]))?;
        let same = first.bytes().zip(second.bytes()).take_while(|(left, right)| left == right).count();
        if first == second {
            return Ok(Self::unknown());
        }
        let end = first.floor_char_boundary(same.min(second.find(MARKERS[1]).unwrap_or(same)));
        let ending = first[end..first.floor_char_boundary(end + LOOKAHEAD_BYTES)].to_owned();
        // Gemma 3 puts two newlines before a picture, and they merge with a newline before them.
        let mut endings = vec![ending, "\n\n".to_owned()];
        endings.extend((!takes_parts).then(|| MARKERS[1].to_owned()));
        Ok(Self::BeforeMedia { text: first[..end].to_owned(), endings })
    }
}
