//! vLLM's chats. Its Responses and Messages are converted to those.

pub mod anthropic;
mod message;
pub mod responses;

use minijinja::Value;

use self::message::{Reader, without_developer};
use super::chat::{chosen_tool, list};
use super::{Dialect, has_media};
use crate::dict::{Dict, dict};
use crate::draft::{Content, Draft, Length, Media, Truncation};
use crate::error::Result;
use crate::field::Field;

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// A request as a chat.
struct Chat<'a> {
    /// Each with its place in the request.
    messages: Vec<Field<'a, 'a>>,
    tools: Option<Value>,
    /// The request's template arguments, under those that its fields stand for.
    arguments: Dict,
    effort: Option<&'a str>,
    is_responses: bool,
}

pub fn draft(dialect: &Dialect, body: &Field, now: i64) -> Result<Draft> {
    let forwarded = body.get("kv_transfer_params");
    if forwarded.get("prompt_token_ids").is_given() {
        return Err(forwarded
            .get("prompt_token_ids")
            .declined("the engine's flags decide whether it uses them"));
    }
    let mut arguments = template_arguments(body)?;
    for (name, default) in [("add_generation_prompt", true), ("continue_final_message", false)] {
        arguments.insert(name, body.get(name).flag()?.unwrap_or(default));
    }
    let documents = body.get("documents");
    documents.items()?.try_for_each(|document| document.dict().map(drop))?;
    arguments.extend(documents.value().map(|documents| ("documents", documents.clone())));

    let (tools, tool_choice, messages) = (body.get("tools"), body.get("tool_choice"), body.get("messages"));
    chosen_tool(&tool_choice)?;
    let read_tool = |given: Field| {
        if given.get("type").str()?.is_some_and(|kind| kind != "function") {
            return Err(given.get("type").invalid("expected function"));
        }
        let function = given.get("function");
        tool(&function, &function.get("parameters"), given.get("defer_loading").flag()?)
    };
    let tools = tools.items()?.map(read_tool).collect::<Result<Vec<_>>>()?;
    let chat = Chat {
        messages: messages.items()?.collect(),
        tools: offered(dialect, &tool_choice, !tools.is_empty(), tools),
        arguments,
        effort: effort(&body.get("reasoning_effort"))?,
        is_responses: false,
    };
    let max_tokens = ["max_completion_tokens", "max_tokens"].map(|name| body.get(name));
    Ok(Draft {
        add_special_tokens: body.get("add_special_tokens").flag()?.unwrap_or(false),
        truncation: truncation(body, &max_tokens[usize::from(!max_tokens[0].is_given())])?,
        ..chat.render(dialect, has_media(body), now)?.into()
    })
}

impl Chat<'_> {
    fn render(&self, dialect: &Dialect, has_media: bool, now: i64) -> Result<Content> {
        let arguments = self.merged_arguments(dialect);
        let template = dialect.template(arguments.given("tools").is_some())?;
        let render = |media| {
            let mut reader = Reader::new(template.takes_parts, media, self.is_responses);
            let mut messages =
                self.messages.iter().map(|given| reader.message(given)).collect::<Result<Vec<_>>>()?;
            if messages.iter().any(|message| message.has_role("developer"))
                && !["\"developer\"", "'developer'"].iter().any(|word| template.source.contains(word))
            {
                messages = without_developer(messages);
            }
            dialect.apply(template, messages, &arguments, now)
        };
        if has_media {
            Content::before_media(template.takes_parts, render)
        } else {
            render(Media::Part).map(Content::Text)
        }
    }

    /// The request's go over its tools, and those over the engine's defaults.
    fn merged_arguments(&self, dialect: &Dialect) -> Dict {
        let mut given = self.arguments.clone();
        if let Some(effort) = self.effort {
            given.insert("reasoning_effort", effort);
            given.insert_if_absent("enable_thinking", effort != "none");
        }
        let mut merged = dialect.default_arguments.clone();
        merged.extend(self.tools.clone().map(|tools| ("tools", tools)));
        let passes_unset = self.is_responses && dialect.default_arguments.entries().is_empty();
        for (name, value) in given.entries().iter().cloned() {
            if !value.is_none() && value.as_str() != Some("auto") {
                merged.insert(name, value);
            } else if passes_unset {
                merged.insert_if_absent(name, value);
            }
        }
        merged
    }
}

fn template_arguments(body: &Field) -> Result<Dict> {
    Ok(body.get("chat_template_kwargs").dict()?.cloned().unwrap_or_default())
}

fn effort<'a>(field: &Field<'a, '_>) -> Result<Option<&'a str>> {
    match field.str()? {
        Some(effort) if !EFFORTS.contains(&effort) => {
            Err(field.invalid(format!("expected one of {}", EFFORTS.join(", "))))
        }
        effort => Ok(effort),
    }
}

/// vLLM rebuilds a tool from the keys that it knows, in its own order.
fn tool(function: &Field, parameters: &Field, defer_loading: Option<bool>) -> Result<Dict> {
    function.required_dict()?;
    function.get("description").str()?;
    parameters.dict()?;
    let mut rebuilt = dict! {
        "name": function.get("name").required_text()?,
        "description": function.get("description").value_or_null(),
        "parameters": parameters.value_or_null(),
    };
    let flag = |name, value: Option<bool>| value.map(|value| (name, Value::from(value)));
    rebuilt.extend(flag("strict", function.get("strict").flag()?));
    rebuilt.extend(flag("defer_loading", function.get("defer_loading").flag()?.or(defer_loading)));
    let mut tool = dict! { "type": "function", "function": rebuilt };
    tool.extend(flag("defer_loading", defer_loading));
    Ok(tool)
}

fn offered(dialect: &Dialect, tool_choice: &Field, is_given: bool, tools: Vec<Dict>) -> Option<Value> {
    let is_excluded = dialect.excludes_unwanted_tools && tool_choice.as_str() == Some("none");
    (is_given && !is_excluded).then(|| list(tools))
}

pub fn truncation(body: &Field, max_tokens: &Field) -> Result<Option<Truncation>> {
    let (length, side) = (body.get("truncate_prompt_tokens"), body.get("truncation_side"));
    let keeps_start = match side.str()? {
        None | Some("left") => false,
        Some("right") => true,
        Some(_) => return Err(side.invalid("expected left or right")),
    };
    let length = match length.integer()? {
        None => return Ok(None),
        Some(-1) => context(max_tokens)?,
        Some(tokens @ 1..) => Length::Tokens(tokens as usize),
        Some(_) => return Err(length.invalid("expected -1 or a positive number")),
    };
    Ok(Some(Truncation { length, keeps_start }))
}

/// Room is left for one token of output.
fn context(max_tokens: &Field) -> Result<Length> {
    Ok(Length::Context { reserved: usize::from(max_tokens.integer()? != Some(0)) })
}
