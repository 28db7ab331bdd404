//! vLLM's `/v1/messages`.

use minijinja::Value;

use super::message::BILLING_HEADER;
use super::{Chat, effort, template_arguments, tool};
use crate::dialect::chat::{join, list, text_part, with_late_system_message};
use crate::dialect::{Dialect, has_media};
use crate::dict::{Dict, dict};
use crate::draft::{Content, Draft};
use crate::error::Result;
use crate::field::Field;
use crate::template;

pub fn draft(dialect: &Dialect, body: &Field, now: i64) -> Result<Draft> {
    let given = body.get("messages");
    let mut system = system_texts(&body.get("system"))?;
    let mut messages = Vec::new();
    let mut merges_system = None;
    for (index, message) in given.items()?.enumerate() {
        message.required_dict()?;
        let (role, content) = (message.get("role").required_str()?, message.get("content"));
        let converted = match role {
            "system" => {
                let has_header = content.as_str().is_some_and(|text| text.starts_with(BILLING_HEADER));
                let texts = if has_header { Vec::new() } else { system_texts(&content)? };
                if *merges_system.get_or_insert_with(|| needs_system_first(dialect)) {
                    system.extend(texts);
                    continue;
                }
                system_message(texts).into_iter().collect()
            }
            "user" | "assistant" if content.is_list() => from_blocks(role, &content)?,
            "user" | "assistant" => vec![dict! { "role": role, "content": content.required_text()? }],
            _ => return Err(message.get("role").invalid("expected user, assistant or system")),
        };
        messages.extend(converted.into_iter().map(|message| (index, Value::from(message))));
    }
    messages.splice(..0, system_message(system).map(|message| (0, message.into())));

    let tools = body.get("tools");
    let is_excluded =
        dialect.excludes_unwanted_tools && body.get("tool_choice").get("type").as_str() == Some("none");
    let functions = tools.items()?.map(|given| function(&given)).collect::<Result<Vec<_>>>()?;
    let chat = Chat {
        messages: messages.iter().map(|(index, message)| given.item(*index, message)).collect(),
        tools: (tools.is_given() && !is_excluded).then(|| list(functions)),
        arguments: for_an_answer(template_arguments(body)?),
        effort: match body.get("thinking").get("type").str()? {
            Some("disabled" | "between_tools") => Some(effort_without_thinking(dialect, now)),
            _ => effort(&body.get("output_config").get("effort"))?,
        },
        is_responses: false,
    };
    Ok(chat.render(dialect, has_media(body), now)?.into())
}

fn for_an_answer(mut arguments: Dict) -> Dict {
    arguments.insert("add_generation_prompt", true);
    arguments.insert("continue_final_message", false);
    arguments
}

fn system_texts(content: &Field) -> Result<Vec<Value>> {
    let mut texts = Vec::new();
    if content.is_list() {
        for block in content.items()? {
            match block.get("type").required_str()? {
                "text" => texts.extend(block.get("text").text()?),
                "tool_addition" | "tool_removal" => {
                    return Err(block.declined("a change of tools is not rendered here"));
                }
                _ => {}
            }
        }
        texts.retain(|text| !text.as_str().is_some_and(|text| text.starts_with(BILLING_HEADER)));
    } else {
        texts.extend(content.text()?);
    }
    texts.retain(Value::is_true);
    Ok(texts)
}

fn system_message(texts: Vec<Value>) -> Option<Dict> {
    (!texts.is_empty()).then(|| dict! { "role": "system", "content": join(texts, "") })
}

/// Tool results become messages of their own, before the rest.
fn from_blocks(role: &str, blocks: &Field) -> Result<Vec<Dict>> {
    let (mut messages, mut parts, mut calls, mut reasoning) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for block in blocks.items()? {
        match block.get("type").required_str()? {
            "text" => parts.extend(block.get("text").text()?.filter(Value::is_true).map(text_part)),
            "image" => parts.extend(block.get("source").is_true().then(picture)),
            "thinking" => reasoning.extend(block.get("thinking").text()?),
            "redacted_thinking" | "tool_reference" => {}
            "tool_use" if block.get("id").is_true() => {
                let input = block.get("input").dict()?.cloned().unwrap_or_default();
                let arguments = template::to_json(&input.into())
                    .ok_or_else(|| block.get("input").declined("has an endless number"))?;
                let function =
                    dict! { "name": block.get("name").str()?.unwrap_or_default(), "arguments": arguments };
                calls.push(dict! { "id": block.get("id").required_text()?, "type": "function", "function": function });
            }
            "tool_result" if role == "user" => messages.extend(tool_result(&block)?),
            _ => return Err(block.declined("this block is not rendered here")),
        }
    }
    if role == "assistant" || !parts.is_empty() {
        let mut message = dict! { "role": role, "content": list(parts), "tool_calls": list(calls) };
        message.extend((!reasoning.is_empty()).then(|| ("reasoning", join(reasoning, ""))));
        messages.push(message);
    }
    Ok(messages)
}

fn tool_result(block: &Field) -> Result<Vec<Dict>> {
    let content = block.get("content");
    let (mut texts, mut pictures, mut parts) = (Vec::new(), Vec::new(), Vec::new());
    if content.is_list() {
        for item in content.items()? {
            match item.get("type").as_str() {
                Some("text") => texts.push(item.get("text").text()?.unwrap_or_else(|| "".into())),
                Some("image") => pictures.push(picture()),
                Some("tool_reference") => {
                    let name =
                        ["tool_name", "name"].map(|key| item.get(key)).into_iter().find(Field::is_true);
                    parts.extend(
                        name.map(|name| dict! { "type": "tool_reference", "name": name.value_or_null() }),
                    );
                }
                _ => {}
            }
        }
    } else {
        texts.extend(content.text()?);
    }
    parts.extend(Some(join(texts, "\n")).filter(Value::is_true).map(text_part));
    let id = block.get("tool_use_id").str()?.unwrap_or_default();
    let mut messages = vec![dict! { "role": "tool", "tool_call_id": id, "content": list(parts) }];
    messages.extend((!pictures.is_empty()).then(|| dict! { "role": "user", "content": list(pictures) }));
    Ok(messages)
}

fn picture() -> Dict {
    dict! { "type": "image_url" }
}

fn function(given: &Field) -> Result<Dict> {
    let field = given.get("input_schema");
    let mut schema = field.required_dict()?.clone();
    schema.insert_if_absent("type", "object");
    tool(given, &field.holding(&schema.into()), None)
}

fn needs_system_first(dialect: &Dialect) -> bool {
    [false, true]
        .into_iter()
        .any(|has_tools| dialect.template(has_tools).ok().and_then(with_late_system_message).is_none())
}

/// vLLM takes "none" only if the template tells that from every other effort.
fn effort_without_thinking(dialect: &Dialect, now: i64) -> &'static str {
    let message = Value::from(dict! { "role": "user", "content": "Hi" });
    let text_for = |effort| {
        let chat = Chat {
            messages: vec![Field::body(&message)],
            tools: None,
            arguments: for_an_answer(Dict::default()),
            effort: Some(effort),
            is_responses: false,
        };
        if let Ok(Content::Text(text)) = chat.render(dialect, false, now) { Some(text) } else { None }
    };
    let none = text_for("none");
    let is_distinct = none.is_some()
        && ["low", "medium", "high", "xhigh", "max"].into_iter().all(|it| text_for(it) != none);
    if is_distinct { "none" } else { "low" }
}
