//! SGLang's chats.

pub mod responses;

use minijinja::Value;

use super::chat::{ArgumentParser, chosen_tool, join, list, text_part};
use super::media::{is_media, modality};
use super::{Dialect, completion, has_media};
use crate::dict::{Dict, dict};
use crate::draft::{Content, Draft, Media};
use crate::error::{Error, Result};
use crate::field::Field;
use crate::template::Template;

const ROLES: [&str; 7] = ["system", "assistant", "tool", "function", "developer", "latest_reminder", "root"];

pub fn draft(dialect: &Dialect, body: &Field, now: i64) -> Result<Draft> {
    if body.get("session_params").is_true() {
        return Err(body.get("session_params").declined("only the engine has that session"));
    }
    if body.get("input_ids").is_given() && !has_media(body) {
        return Ok(Content::Ids(completion::ids(&body.get("input_ids"))?).into());
    }
    let template = dialect.template(false)?;
    let arguments = template_arguments(dialect, template, body)?;
    let tools = offered_tools(body)?;
    let continues = body.get("continue_final_message").flag()?.unwrap_or(false);

    let render = |media| {
        let mut reader =
            Reader { takes_parts: template.takes_parts, media, arguments: ArgumentParser::new() };
        let given = body.get("messages");
        let mut messages =
            given.items()?.map(|message| reader.message(&message)).collect::<Result<Vec<_>>>()?;
        let answer = take_last_answer(&mut messages, continues);
        let apply = |messages, tools: Vec<Value>| {
            let mut arguments = arguments.clone();
            arguments.extend((!tools.is_empty()).then(|| ("tools", list(tools))));
            dialect.apply(template, messages, &arguments, now)
        };
        let text = if tools.is_empty() {
            apply(messages, Vec::new())
        } else {
            // Where the template raises an exception, SGLang tries again with the bare functions.
            match apply(messages.clone(), tools.iter().cloned().map(Value::from).collect()) {
                Err(Error::Invalid(_)) => {
                    apply(messages, tools.iter().filter_map(|tool| tool.get("function")).cloned().collect())
                }
                outcome => outcome,
            }
        };
        Ok((text?, answer))
    };
    // A template that takes strings is not told of media at all.
    if template.takes_parts && has_media(body) {
        check_results_stay_in_order(&body.get("messages"))?;
        return Ok(Content::before_media(true, |media| Ok(render(media)?.0))?.into());
    }
    Ok(match render(Media::Part)? {
        (chat, Some(answer)) if !answer.is_empty() => Content::Continued { chat, answer },
        (chat, _) => Content::Text(chat),
    }
    .into())
}

/// A last message of the assistant is the answer's beginning if it is continued, and else becomes the user's.
fn take_last_answer(messages: &mut Vec<Dict>, continues: bool) -> Option<String> {
    let last = messages.last_mut().filter(|last| last.has_role("assistant"))?;
    let text = last.get("content")?.as_str()?.to_owned();
    if continues {
        messages.pop();
        return Some(text);
    }
    if last.get("reasoning_content").is_none() {
        *last = dict! { "role": "user", "content": text };
    }
    None
}

/// For some templates SGLang sorts neighbouring tool results, if one of them has media.
fn check_results_stay_in_order(messages: &Field) -> Result<()> {
    let is_result = |message: &Field| matches!(message.get("role").as_str(), Some("tool" | "function"));
    let has_media = |message: &Field| {
        message.get("content").items().is_ok_and(|mut parts| parts.any(|part| is_media(&part)))
    };
    let messages: Vec<_> = messages.items()?.collect();
    match messages.windows(2).find(|pair| pair.iter().all(is_result) && pair.iter().any(has_media)) {
        Some(pair) => Err(pair[0].declined("the engine may reorder tool results that have media")),
        None => Ok(()),
    }
}

fn template_arguments(dialect: &Dialect, template: &Template, body: &Field) -> Result<Dict> {
    let given = body.get("chat_template_kwargs");
    let mut arguments = given.dict()?.cloned().unwrap_or_default();
    for name in ["tools", "add_generation_prompt", "continue_final_message"] {
        if arguments.get(name).is_some() {
            return Err(given.get(name).declined("SGLang sets this itself"));
        }
    }
    let (effort, thinks) = reasoning(body)?;
    if let Some(thinks) = thinks {
        arguments.insert_if_absent("thinking", thinks);
        arguments.insert_if_absent("enable_thinking", thinks);
    }
    let mut merged: Dict = effort.map(|effort| ("reasoning_effort", effort)).into_iter().collect();
    merged.extend(dialect.default_arguments.entries().iter().cloned());
    let is_null_effort =
        |(name, value): &&(Value, Value)| name.as_str() == Some("reasoning_effort") && value.is_none();
    merged.extend(arguments.entries().iter().filter(|entry| !is_null_effort(entry)).cloned());

    // Nemotron 3 has a switch of its own for this.
    if merged.get("reasoning_effort").and_then(Value::as_str) == Some("low")
        && ["low_effort", "truncate_history_thinking"].iter().all(|word| template.source.contains(word))
    {
        merged.insert_if_absent("low_effort", true);
    }
    merged.insert("add_generation_prompt", true);
    Ok(merged)
}

/// The effort, and whether to think. Three fields can say so, and the later ones win.
fn reasoning(body: &Field) -> Result<(Option<Value>, Option<bool>)> {
    let (reasoning, thinking) = (body.get("reasoning"), body.get("thinking"));
    let efforts = [
        thinking.get("effort"),
        reasoning.get("effort"),
        reasoning.get("reasoning_effort"),
        body.get("reasoning_effort"),
    ];
    let effort = match efforts.iter().find(|effort| effort.is_given()) {
        None => None,
        Some(effort) => match effort.as_str() {
            Some("off") => Some("none"),
            Some(word) if word.bytes().all(|letter| letter.is_ascii_lowercase()) => Some(word),
            _ => return Err(effort.declined("an effort that is a number is not rendered here")),
        },
    };
    let enabled = reasoning.get(if reasoning.get("enabled").is_given() { "enabled" } else { "enable" });
    let thinks = (thinking.get("type").value().map(|kind| kind.as_str() != Some("disabled")))
        .or(effort.map(|effort| effort != "none"))
        .or(enabled.flag()?.filter(|&enabled| enabled))
        .or(thinking.value().and_then(Dict::of).map(|_| true));
    Ok((effort.map(Value::from), thinks))
}

fn offered_tools(body: &Field) -> Result<Vec<Dict>> {
    let (given, tool_choice) = (body.get("tools"), body.get("tool_choice"));
    let chosen = chosen_tool(&tool_choice)?;
    let mut tools = Vec::new();
    for given in given.items()? {
        let name = given.get("function").get("name").required_str()?;
        if tool_choice.as_str() != Some("none") && chosen.is_none_or(|chosen| chosen == name) {
            tools.push(tool(&given)?);
        }
    }
    Ok(tools)
}

/// The keys that SGLang knows, in the client's order, and then those that the client left out.
fn tool(given: &Field) -> Result<Dict> {
    let (function, defer_loading) =
        (given.get("function"), given.get("defer_loading").flag()?.map(Value::from));
    function.get("description").str()?;
    let known = [
        ("description", Some(function.get("description").value_or_null())),
        ("name", Some(function.get("name").required_text()?)),
        ("parameters", Some(function.get("parameters").value_or_null())),
        ("strict", function.get("strict").flag()?.map(Value::from)),
        ("defer_loading", function.get("defer_loading").flag()?.map(Value::from).or(defer_loading.clone())),
    ];
    let known: Dict = known.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    let keys = function.required_dict()?.entries().iter().chain(known.entries()).map(|(key, _)| key);
    let function: Dict = keys.filter_map(|key| Some((key.clone(), known.find(key)?.clone()))).collect();
    let mut tool = dict! { "type": given.get("type").str()?.unwrap_or("function"), "function": function };
    tool.extend(defer_loading.map(|flag| ("defer_loading", flag)));
    Ok(tool)
}

struct Reader {
    takes_parts: bool,
    media: Media,
    arguments: ArgumentParser,
}

impl Reader {
    fn message(&mut self, given: &Field) -> Result<Dict> {
        given.required_dict()?;
        let role = given.get("role").required_str()?;
        if role == "user" {
            return Ok(dict! { "role": role, "content": self.content(&given.get("content"), role)?.0 });
        }
        let role = ROLES.into_iter().find(|known| known.eq_ignore_ascii_case(role));
        let role =
            role.ok_or_else(|| given.get("role").invalid(format!("expected user, {}", ROLES.join(", "))))?;
        let (content, thinking) = self.content(&given.get("content"), role)?;

        let mut message = dict! { "role": role };
        // Parts are put back after the other keys.
        let comes_last = self.takes_parts && given.get("content").is_list();
        message.extend((!comes_last).then(|| ("content", content.clone())));
        for name in ["tool_call_id", "name", "phase"] {
            message.extend(given.get(name).text()?.map(|text| (name, text)));
        }
        let alias = given.get("reasoning").text().ok().flatten().filter(|_| role == "assistant");
        let reasoning = given.get("reasoning_content").text()?.or(alias).or(thinking);
        message.extend(reasoning.map(|text| ("reasoning_content", text)));
        let (calls, tools) = (given.get("tool_calls"), given.get("tools"));
        if calls.is_given() {
            let calls = calls.items()?.map(|call| self.call(&call, role)).collect::<Result<Vec<_>>>()?;
            message.insert("tool_calls", list(calls));
        }
        if tools.is_given() {
            message
                .insert("tools", list(tools.items()?.map(|given| tool(&given)).collect::<Result<Vec<_>>>()?));
        }
        message.extend(given.get("prefix").flag()?.map(|flag| ("prefix", flag.into())));
        message.insert_if_absent("content", content);
        Ok(message)
    }

    /// Also returns the text of the thinking parts.
    fn content(&self, content: &Field, role: &str) -> Result<(Value, Option<Value>)> {
        if !content.is_list() {
            return Ok((content.text()?.unwrap_or_else(|| "".into()), None));
        }
        let (mut parts, mut thinking) = (Vec::new(), Vec::new());
        for part in content.items()? {
            part.required_dict()?;
            match part.get("type").required_str()? {
                "text" => parts.push(text_part(part.get("text").required_text()?)),
                "thinking" | "reasoning" if role == "assistant" => {
                    thinking.push(
                        part.get(if part.get("text").is_given() { "text" } else { "thinking" })
                            .required_text()?,
                    );
                }
                "tool_reference" => {
                    parts.push(dict! { "type": "tool_reference", "name": part.get("name").required_text()? })
                }
                _ if let Some(modality) = modality(&part) => parts.push(match self.media {
                    Media::Part => dict! { "type": modality },
                    Media::Marker(marker) => text_part(marker),
                }),
                _ => {
                    return Err(part.get("type").invalid("expected text, image_url or another type of part"));
                }
            }
        }
        let is_flattened =
            !self.takes_parts || role == "tool" && parts.iter().all(|part| part.get("text").is_some());
        let content = if is_flattened {
            join(parts.iter().filter_map(|part| part.get("text")).cloned(), " ")
        } else {
            list(parts)
        };
        Ok((content, (!thinking.is_empty()).then(|| join(thinking, ""))))
    }

    fn call(&mut self, given: &Field, role: &str) -> Result<Dict> {
        let function = given.get("function");
        let arguments = match function.get("arguments") {
            text if role == "assistant" && text.as_str().is_some() => {
                self.arguments.object(&text)?.ok_or_else(|| text.invalid("expected a JSON object"))?
            }
            other => other.value_or_null(),
        };
        Ok(dict! {
            "id": given.get("id").value_or_null(),
            "index": given.get("index").value_or_null(),
            "type": "function",
            "function": dict! { "name": function.get("name").required_text()?, "arguments": arguments },
        })
    }
}
