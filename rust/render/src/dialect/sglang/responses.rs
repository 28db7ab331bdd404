//! SGLang's `/v1/responses`.

use minijinja::Value;

use crate::dialect::chat::{
    ArgumentParser, LATE_SYSTEM_TEXT, join, list, text_part, with_late_system_message,
};
use crate::dialect::{Dialect, has_media};
use crate::dict::{Dict, dict};
use crate::draft::Draft;
use crate::error::Result;
use crate::field::Field;

pub fn draft(dialect: &Dialect, body: &Field, now: i64) -> Result<Draft> {
    let input = body.get("input");
    if has_media(body) {
        return Err(input.declined("SGLang's responses with media are not rendered here"));
    }
    let mut messages = Vec::new();
    let instructions = body.get("instructions").text()?.filter(Value::is_true);
    messages.extend(instructions.map(|text| dict! { "role": "system", "content": text }));
    if input.is_list() {
        let mut arguments = ArgumentParser::new();
        for item in input.items()? {
            match (message(&item, &mut arguments)?, messages.last_mut()) {
                (Some(next), Some(last)) if is_one_turn(last, &next) => merge(last, &next),
                (next, _) => messages.extend(next),
            }
        }
    } else {
        messages.push(dict! { "role": "user", "content": input.required_text()? });
    }
    let keeps_late_system = with_late_system_message(dialect.template(false)?)
        .is_some_and(|text| text.contains(LATE_SYSTEM_TEXT));
    if !keeps_late_system {
        let system = messages.extract_if(.., |message| message.has_role("system"));
        let texts: Vec<_> = system.flat_map(|message| texts(message.get("content"))).collect();
        let merged = (!texts.is_empty()).then(|| dict! { "role": "system", "content": join(texts, "\n\n") });
        messages.splice(..0, merged);
    }

    let (choice, reasoning) = (body.get("tool_choice"), body.get("reasoning"));
    let chosen = choice.get("name").value().or(choice.get("function").get("name").value());
    let effort =
        reasoning.dict()?.map(|given| given.get("effort").cloned().unwrap_or_else(|| "medium".into()));
    let chat = dict! {
        "messages": list(messages),
        "tools": list(functions(&body.get("tools"))?),
        "tool_choice": match chosen {
            Some(name) => dict! { "function": dict! { "name": name.clone() } }.into(),
            None => Value::from(choice.as_str().unwrap_or("auto")),
        },
        "reasoning_effort": effort,
        "chat_template_kwargs": body.get("chat_template_kwargs").value_or_null(),
    };
    super::draft(dialect, &Field::body(&chat.into()), now)
}

fn functions(tools: &Field) -> Result<Vec<Dict>> {
    let mut functions = Vec::new();
    for tool in tools.items()? {
        match tool.get("type").required_str()? {
            "function" => functions.push(dict! { "function": dict! {
                "name": tool.get("name").required_text()?,
                "description": tool.get("description").value_or_null(),
                "parameters": tool.get("parameters").value_or_null(),
                "strict": tool.get("strict").flag()?.unwrap_or(false),
            } }),
            "custom" | "namespace" => return Err(tool.declined("this type of tool is not rendered here")),
            _ => {}
        }
    }
    Ok(functions)
}

fn message(item: &Field, arguments: &mut ArgumentParser) -> Result<Option<Dict>> {
    item.required_dict()?;
    let part_texts = |parts: &Field| -> Result<Vec<_>> {
        parts.items()?.filter_map(|part| part.get("text").text().transpose()).collect()
    };
    Ok(match item.get("type").str()? {
        Some("function_call") => {
            let given = item.get("arguments");
            let text = if arguments.object(&given)?.is_some() { given.required_text()? } else { "{}".into() };
            let function = dict! { "name": item.get("name").required_text()?, "arguments": text };
            let call = dict! { "id": item.get("call_id").required_text()?, "function": function };
            Some(dict! { "role": "assistant", "tool_calls": list([call]) })
        }
        Some("function_call_output") => {
            let output = item.get("output");
            let content =
                if output.is_list() { join(part_texts(&output)?, "") } else { output.required_text()? };
            Some(
                dict! { "role": "tool", "tool_call_id": item.get("call_id").required_text()?, "content": content },
            )
        }
        Some("reasoning") => {
            let sources = [part_texts(&item.get("summary"))?, part_texts(&item.get("content"))?];
            match sources.into_iter().find(|texts| texts.iter().any(Value::is_true)) {
                Some(texts) => Some(dict! {
                    "role": "assistant",
                    "reasoning_content": join(texts.into_iter().filter(Value::is_true), "\n"),
                }),
                None if item.get("encrypted_content").is_true() => {
                    return Err(item.get("encrypted_content").declined("only the engine can read it"));
                }
                None => None,
            }
        }
        None | Some("message") => {
            let (role, content) = (item.get("role").required_str()?, item.get("content"));
            let mut texts =
                if content.is_list() { part_texts(&content)? } else { vec![content.required_text()?] };
            if role == "developer" {
                let labelled =
                    ["Developer instructions:".into()].into_iter().chain(texts.drain(..texts.len().min(1)));
                let labelled = join(labelled, "\n");
                texts.insert(0, labelled);
            }
            let mut message = dict! {
                "role": if role == "developer" { "system" } else { role },
                "content": if content.is_list() { list(texts.into_iter().map(text_part)) } else { join(texts, "") },
            };
            message.extend(item.get("phase").text()?.map(|phase| ("phase", phase)));
            Some(message)
        }
        Some(_) => return Err(item.declined("this type of item is not rendered here")),
    })
}

fn is_one_turn(last: &Dict, next: &Dict) -> bool {
    let has_only = |message: &Dict, key| message.entries().len() == 2 && message.get(key).is_some();
    last.has_role("assistant")
        && next.has_role("assistant")
        && (last.get("phase") == next.get("phase")
            || has_only(last, "reasoning_content")
            || last.get("phase") == Some(&"commentary".into()) && has_only(next, "tool_calls"))
}

fn merge(last: &mut Dict, next: &Dict) {
    for (key, new) in next.entries().iter().filter(|(_, new)| new.as_str() != Some("")) {
        let merged = match (key.as_str(), last.find(key).filter(|old| old.as_str() != Some(""))) {
            (Some("reasoning_content"), Some(old)) => join([old.clone(), new.clone()], "\n"),
            (Some("tool_calls"), Some(old)) => {
                list([old, new].iter().flat_map(|calls| calls.try_iter()).flatten())
            }
            (Some("content"), Some(old)) if old.as_str().and(new.as_str()).is_some() => {
                join([old.clone(), new.clone()], "\n\n")
            }
            (Some("content"), Some(old)) => {
                list([old, new].into_iter().flat_map(|it| texts(Some(it))).map(text_part))
            }
            _ => new.clone(),
        };
        last.insert(key.clone(), merged);
    }
}

/// Of a string, or of a list of text parts.
fn texts(content: Option<&Value>) -> Vec<Value> {
    match content.and_then(Value::downcast_object_ref::<Vec<Value>>) {
        Some(parts) => parts.iter().filter_map(|part| Dict::of(part)?.get("text")).cloned().collect(),
        None => content.into_iter().cloned().collect(),
    }
}
