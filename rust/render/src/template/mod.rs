//! Runs a chat template with the results that it has in transformers, which uses Jinja2.
//!
//! minijinja is close to Jinja2, but its values are not Python's: it prints `1e-07` otherwise, loops over
//! `none`, and has no `dict.items`. So a template is translated into one that leaves all such operations
//! to the filters here, and can call only the filters that are known to agree.

mod clock;
mod filters;
mod methods;
mod operators;
mod outline;
mod printing;
mod python;
mod sequences;
mod translate;

use std::error::Error as _;
use std::io;

use minijinja::machinery::{self, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};

use self::outline::Outline;
use self::python::Stop;
pub use self::python::is_space;
use self::translate::Translation;
use crate::dialect::Engine;
use crate::dict::Dict;
use crate::error::{Error, Result};
use crate::json::MAX_BYTES;

/// One unit is an instruction, or 64 bytes of text made or searched. A message takes about 200.
const FUEL: u64 = 20_000_000;
const MAX_TEXT_BYTES: usize = 2 * MAX_BYTES;

pub struct Template {
    environment: Environment<'static>,
    /// The line of `source` that each line of the translation came from.
    lines: Vec<u16>,
    pub source: String,
    /// Whether the engine hands this template a message's content as a list of parts.
    pub takes_parts: bool,
    /// Whether it uses transformers' `generation` block.
    pub marks_generation: bool,
}

impl Template {
    pub fn new(source: &str, engine: Engine) -> Result<Self> {
        let mut syntax = SyntaxConfig::builder();
        let as_in_transformers = syntax.trim_blocks(true).lstrip_blocks(true).build().map_err(unparsed)?;
        let normalized = source.replace("\r\n", "\n").replace('\r', "\n");
        let prepared = prepare(&normalized, &as_in_transformers)?;
        let marks_generation = prepared != normalized;
        let tree = machinery::parse(&prepared, "", as_in_transformers).map_err(unparsed)?;
        let outline = Outline::of(&tree);
        let Translation { text, lines } = translate::translate(&tree, &outline)?;

        let mut environment = Environment::empty();
        environment
            .set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().map_err(unparsed)?);
        environment.set_fuel(Some(FUEL));
        environment.set_formatter(|out, _, value| Ok(out.write_str(&printing::str(value)?)?));
        filters::register(&mut environment);
        methods::register(&mut environment);
        operators::register(&mut environment);
        sequences::register(&mut environment);
        environment.add_template_owned("", text).map_err(unparsed)?;
        let takes_parts = match engine {
            Engine::Vllm => outline.takes_parts_in_vllm(),
            Engine::Sglang => outline.takes_parts_in_sglang(source),
        };
        Ok(Self { environment, lines, source: source.to_owned(), takes_parts, marks_generation })
    }

    /// `now` is in seconds since 1970. `Error::Invalid` means that Jinja2 would raise an exception too.
    pub fn render(&self, mut variables: Dict, now: i64) -> Result<String> {
        variables.insert(clock::NOW, now);
        let mut text = BoundedText(Vec::with_capacity(16 << 10));
        let template = self.environment.get_template("").map_err(unparsed)?;
        template.render_captured_to(variables, &mut text).map_err(|error| self.explain(&error))?;
        // SAFETY: minijinja writes whole strings, and `BoundedText` takes each whole or not at all.
        Ok(unsafe { String::from_utf8_unchecked(text.0) })
    }

    /// minijinja's own details may quote the request, so they are left out.
    fn explain(&self, error: &minijinja::Error) -> Error {
        let line = error.line().and_then(|line| self.lines.get(line.checked_sub(2)?)).unwrap_or(&1);
        let fails = |cause: &str| {
            Error::Invalid(format!("messages: the chat template fails at line {line}: {cause}"))
        };
        let unsupported = |what: &dyn std::fmt::Display| {
            Error::Declined(format!("line {line} of the chat template cannot be run here: {what}"))
        };
        match (error.source().and_then(|source| source.downcast_ref()), error.kind()) {
            (Some(Stop::Refused(words)), _) => {
                Error::Invalid(format!("messages: the chat template refuses them: {words}"))
            }
            (Some(Stop::Raises(cause)), _) => fails(cause),
            (_, ErrorKind::UndefinedError) => fails("a value is undefined"),
            (Some(Stop::Unsupported(what)), _) => unsupported(what),
            (_, ErrorKind::OutOfFuel | ErrorKind::WriteFailure) => {
                Error::Limit("messages: too much work or text for the chat template".into())
            }
            // These name something that is in the template.
            (_, ErrorKind::UnknownFilter | ErrorKind::UnknownFunction | ErrorKind::UnknownMethod)
                if let Some(detail) = error.detail() =>
            {
                unsupported(&detail)
            }
            (_, kind) => unsupported(&kind),
        }
    }
}

/// Python's `json.dumps`. None for an integer of more than 128 bits.
pub fn to_json(value: &Value) -> Option<Value> {
    printing::tojson(value, &[]).ok()
}

/// Settles what the two lexers do differently.
fn prepare(source: &str, syntax: &SyntaxConfig) -> Result<String> {
    let (mut prepared, mut copied, mut opens_tag) = (String::new(), 0, false);
    for token in machinery::tokenize(source, false, syntax.clone()) {
        let (token, span) = token.map_err(unparsed)?;
        let (start, end) = (span.start_offset as usize, span.end_offset as usize);
        match token {
            // transformers marks the assistant's text with this block. All that it does here is scope.
            Token::Ident(name @ ("generation" | "endgeneration")) if opens_tag => {
                prepared.extend([&source[copied..start], &name.replace("generation", "with")]);
                copied = end;
            }
            Token::String(_) if has_escape_of_python_alone(&source[start..end]) => {
                return Err(unsupported_at(span.start_line, "an unusual escape in a string"));
            }
            _ => {}
        }
        opens_tag = matches!(token, Token::BlockStart);
    }
    Ok(prepared + &source[copied..])
}

fn has_escape_of_python_alone(literal: &str) -> bool {
    let literal = literal.replace(r"\\", "");
    let mut escaped = literal.split('\\').skip(1).filter_map(|rest| rest.chars().next());
    escaped.any(|letter| "/avNU\n".contains(letter) || !letter.is_ascii())
}

#[expect(clippy::needless_pass_by_value, reason = "it is for `map_err`")]
fn unparsed(error: minijinja::Error) -> Error {
    unsupported_at(error.line().unwrap_or(1) as u16, error.detail().unwrap_or("a syntax error"))
}

fn unsupported_at(line: u16, what: &str) -> Error {
    Error::Declined(format!("line {line} of the chat template cannot be read here: {what}"))
}

struct BoundedText(Vec<u8>);

impl io::Write for BoundedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_TEXT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
