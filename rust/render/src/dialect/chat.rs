//! transformers' `apply_chat_template`, which both engines call, and what else their chats share.

use minijinja::Value;

use super::Dialect;
use crate::dict::{Dict, dict};
use crate::error::{Error, Result};
use crate::field::Field;
use crate::json::{self, MAX_VALUES};
use crate::template::{Template, is_space};

/// transformers appends this to the message that is to be continued, and cuts the text there.
const CONTINUE_TAG: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// As template arguments, these would go to `apply_chat_template` itself or replace a function.
const RESERVED_ARGUMENTS: [&str; 16] = [
    "conversation",
    "conversations",
    "dict",
    "max_length",
    "messages",
    "namespace",
    "padding",
    "range",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "sanitize_control_tokens",
    "self",
    "tokenize",
    "tokenizer_kwargs",
    "truncation",
];

impl Dialect {
    /// `arguments` has `tools`, `add_generation_prompt` and the rest. No message has a null value.
    pub(super) fn apply(
        &self,
        template: &Template,
        mut messages: Vec<Dict>,
        arguments: &Dict,
        now: i64,
    ) -> Result<String> {
        let is_reserved = |name: &&str| arguments.get(name).is_some();
        if let Some(name) = RESERVED_ARGUMENTS.into_iter().find(is_reserved) {
            return Err(Error::Declined(format!(
                "chat_template_kwargs.{name}: is no argument of a template"
            )));
        }
        let is_set = |name| arguments.get(name).is_some_and(Value::is_true);
        let Some(last) = messages.last_mut() else {
            return Err(Error::Invalid("messages: at least one is required".into()));
        };
        if is_set("continue_final_message") && is_set("add_generation_prompt") {
            return Err(Error::Invalid(
                "continue_final_message: needs add_generation_prompt to be false".into(),
            ));
        }
        if is_set("continue_final_message") && !template.source.contains("content") {
            return Err(Error::Invalid("continue_final_message: the template never reads a content".into()));
        }
        let continued = is_set("continue_final_message").then(|| tag_for_continuing(last)).transpose()?;

        let messages = Value::from_object(messages.into_iter().map(with_thinking).collect::<Vec<_>>());
        let mut variables = dict! { "messages": messages, "tools": (), "documents": () };
        let given = self.special_tokens.entries().iter().chain(arguments.entries());
        variables.extend(given.filter(|(name, _)| name.as_str() != Some("continue_final_message")).cloned());
        let mut text = template.render(variables, now)?;

        if let Some(continued) = continued {
            let tag = text
                .rfind(CONTINUE_TAG.trim_end())
                .filter(|_| text.contains(continued.trim_matches(is_space)));
            let tag = tag.ok_or_else(|| {
                Error::Invalid("continue_final_message: the template drops that message".into())
            })?;
            // A template that trimmed the tag would have trimmed the message.
            let is_whole = text[tag..].starts_with(CONTINUE_TAG);
            text.truncate(if is_whole { tag } else { text[..tag].trim_end_matches(is_space).len() });
        }
        Ok(text)
    }
}

/// transformers passes the reasoning under a third name too, as the first key.
fn with_thinking(message: Dict) -> Value {
    let Some(reasoning) = message.get("reasoning_content") else { return message.into() };
    let mut aliased = dict! { "thinking": reasoning.clone() };
    aliased.extend(message.entries().iter().cloned());
    aliased.into()
}

/// Returns the text that was tagged.
fn tag_for_continuing(message: &mut Dict) -> Result<String> {
    let tag = |holder: &mut Dict, key| {
        let text = holder.get(key)?.as_str()?.to_owned();
        holder.insert(key, format!("{text}{CONTINUE_TAG}"));
        Some(text)
    };
    let tag_last_part = |message: &mut Dict| {
        let mut parts: Vec<_> = message.get("content")?.try_iter().ok()?.collect();
        parts
            .iter_mut()
            .rev()
            .find_map(|part| {
                let mut tagged = Dict::of(part)?.clone();
                tag(&mut tagged, "text").inspect(|_| *part = tagged.into())
            })
            .inspect(|_| message.insert("content", Value::from_object(parts)))
    };
    let tagged = tag(message, "content").or_else(|| tag_last_part(message));
    tagged.ok_or_else(|| Error::Invalid("continue_final_message: the last message has no text".into()))
}

pub const LATE_SYSTEM_TEXT: &str = "a system message that comes late";

/// Both engines try this on a template, in a Jinja2 that has none of transformers' additions. None if it fails.
pub fn with_late_system_message(template: &Template) -> Option<String> {
    let messages = [("system", "t"), ("user", "t"), ("system", LATE_SYSTEM_TEXT), ("user", "t")];
    let messages = list(messages.map(|(role, content)| dict! { "role": role, "content": content }));
    let variables =
        dict! { "messages": messages, "add_generation_prompt": false, "strftime_now": Value::UNDEFINED };
    template.render(variables, 0).ok().filter(|_| !template.marks_generation)
}

pub fn text_part(text: impl Into<Value>) -> Dict {
    dict! { "type": "text", "text": text.into() }
}

pub fn list(items: impl IntoIterator<Item = impl Into<Value>>) -> Value {
    Value::from_object(items.into_iter().map(Into::into).collect::<Vec<Value>>())
}

/// Joins strings.
pub fn join(texts: impl IntoIterator<Item = Value>, separator: &str) -> Value {
    match texts.into_iter().collect::<Vec<_>>().as_slice() {
        [text] => text.clone(),
        texts => texts.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(separator).into(),
    }
}

/// Parses the arguments of a request's tool calls, which together may have `MAX_VALUES` values.
pub struct ArgumentParser {
    budget: usize,
}

impl ArgumentParser {
    pub fn new() -> Self {
        Self { budget: MAX_VALUES }
    }

    /// None unless the text is a JSON object.
    pub fn object(&mut self, arguments: &Field) -> Result<Option<Value>> {
        match json::parse(arguments.required_str()?.as_bytes(), &mut self.budget) {
            Ok(value) => Ok(Dict::of(&value).is_some().then_some(value)),
            Err(fault) if fault.is_one_in_python_too() => Ok(None),
            Err(json::Fault::Syntax(_)) => {
                Err(arguments.declined("has half a character, or an endless number"))
            }
            Err(_) => Err(Error::Limit(format!("{arguments}: too large, or nested too deeply"))),
        }
    }
}

/// The name of the one tool that `tool_choice` asks for, if it does.
pub fn chosen_tool<'a>(tool_choice: &Field<'a, '_>) -> Result<Option<&'a str>> {
    match tool_choice.as_str() {
        Some("none" | "auto" | "required") => Ok(None),
        Some(_) => Err(tool_choice.invalid("expected none, auto, required or an object")),
        None if tool_choice.dict()?.is_some() => {
            tool_choice.get("function").get("name").required_str().map(Some)
        }
        None => Ok(None),
    }
}
