//! vLLM's `/v1/responses`.

use minijinja::Value;

use super::{Chat, context, effort, offered, template_arguments, tool};
use crate::dialect::chat::list;
use crate::dialect::{Dialect, has_media};
use crate::dict::{Dict, dict};
use crate::draft::{Draft, Truncation};
use crate::error::Result;
use crate::field::Field;

pub fn draft(dialect: &Dialect, body: &Field, now: i64) -> Result<Draft> {
    let (input, instructions) = (body.get("input"), body.get("instructions"));
    let mut conversation = Conversation::default();
    if let Some(text) = instructions.text()?.filter(Value::is_true) {
        conversation.start(0, dict! { "role": "system", "content": text });
    }
    let mut continues = false;
    if input.is_list() {
        for (index, item) in input.items()?.enumerate() {
            conversation.add(index, &item)?;
            continues = matches!(item.get("type").as_str(), None | Some("message" | "reasoning"))
                && matches!(item.get("status").as_str(), Some("in_progress" | "incomplete"));
        }
    } else {
        conversation.start(0, dict! { "role": "user", "content": input.required_text()? });
    }
    conversation.finish_message();

    let mut arguments = template_arguments(body)?;
    arguments.insert("add_generation_prompt", !continues);
    arguments.insert("continue_final_message", continues);
    let tools = body.get("tools");
    let chat = Chat {
        messages: conversation.done.iter().map(|(index, message)| input.item(*index, message)).collect(),
        tools: offered(dialect, &body.get("tool_choice"), tools.is_true(), functions(&tools)?),
        arguments,
        effort: effort(&body.get("reasoning").get("effort"))?,
        is_responses: true,
    };
    let truncation = match body.get("truncation").str()? {
        Some("auto") => {
            Some(Truncation { length: context(&body.get("max_output_tokens"))?, keeps_start: false })
        }
        _ => None,
    };
    // Unlike a chat, this gets the tokenizer's BOS on top of the template's.
    Ok(Draft { add_special_tokens: true, truncation, ..chat.render(dialect, has_media(body), now)?.into() })
}

fn functions(tools: &Field) -> Result<Vec<Dict>> {
    let mut functions = Vec::new();
    for given in tools.items()? {
        match given.get("type").required_str()? {
            "function" => functions.push(tool(&given, &given.get("parameters"), None)?),
            "custom" | "namespace" | "tool_search" => {
                return Err(given.declined("this type of tool is not rendered here"));
            }
            // The engine's own tools, such as web search, are not shown to a template.
            _ => {}
        }
    }
    Ok(functions)
}

/// Gathers input items into messages. An assistant's reasoning, text and calls come as separate items.
#[derive(Default)]
struct Conversation {
    /// Each with the index of its first item.
    done: Vec<(usize, Value)>,
    last: Option<(usize, Dict)>,
    calls: Vec<Dict>,
}

impl Conversation {
    fn add(&mut self, index: usize, item: &Field) -> Result<()> {
        let keys = item.required_dict()?;
        match item.get("type").str()? {
            Some("function_call") => {
                let mut name = item.get("name").required_str()?.to_owned();
                if let Some(namespace) = item.get("namespace").str()?.filter(|it| !it.is_empty()) {
                    name = format!("{namespace}__{name}");
                }
                let function = dict! { "name": name, "arguments": item.get("arguments").required_text()? };
                let id = item.get("call_id").required_text()?;
                self.assistant(index, None);
                self.calls.push(dict! { "id": id, "function": function, "type": "function" });
            }
            Some("function_call_output") => {
                let (content, id) =
                    (item.get("output").value_or_null(), item.get("call_id").required_text()?);
                self.start(index, dict! { "role": "tool", "content": content, "tool_call_id": id });
            }
            Some("reasoning") if item.get("encrypted_content").is_true() => {
                return Err(item.get("encrypted_content").invalid("vLLM does not take it"));
            }
            Some("reasoning") => {
                let parts = item.get(if item.get("content").is_true() { "content" } else { "summary" });
                self.assistant(index, Some(("reasoning", first_text(&parts)?)));
            }
            None | Some("message") if item.get("role").required_str()? == "assistant" => {
                self.assistant(index, Some(("content", first_text(&item.get("content"))?)));
            }
            None | Some("message") => self.start(index, keys.clone()),
            Some(_) => return Err(item.declined("this type of item is not rendered here")),
        }
        Ok(())
    }

    /// Adds to the last message if that is the assistant's and lacks the key, and else to a new one.
    fn assistant(&mut self, index: usize, entry: Option<(&str, Value)>) {
        let has_room = |last: &Dict| {
            last.has_role("assistant") && entry.as_ref().is_none_or(|(key, _)| last.get(key).is_none())
        };
        if !self.last.as_ref().is_some_and(|(_, last)| has_room(last)) {
            self.start(index, dict! { "role": "assistant" });
        }
        if let Some((_, last)) = &mut self.last {
            last.extend(entry);
        }
    }

    fn start(&mut self, index: usize, message: Dict) {
        self.finish_message();
        self.last = Some((index, message));
    }

    fn finish_message(&mut self) {
        if let Some((index, mut message)) = self.last.take() {
            message.insert("tool_calls", list(self.calls.drain(..)));
            self.done.push((index, message.into()));
        }
    }
}

/// vLLM drops every further part.
fn first_text(content: &Field) -> Result<Value> {
    let text = match content.items() {
        Ok(mut parts) => match parts.next() {
            Some(part) if part.as_str().is_some() => part.text()?,
            Some(part) => part.get("text").text()?,
            None => None,
        },
        Err(_) => content.text()?,
    };
    Ok(text.unwrap_or_else(|| "".into()))
}
