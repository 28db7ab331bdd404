//! A message as vLLM hands it to a template.

use minijinja::Value;

use crate::dialect::chat::{ArgumentParser, join, list, text_part};
use crate::dialect::media::{is_media, modality};
use crate::dict::{Dict, dict};
use crate::draft::Media;
use crate::error::Result;
use crate::field::Field;

/// Claude Code starts its system prompt with this line, which changes with every request.
pub const BILLING_HEADER: &str = "x-anthropic-billing-header";

/// Any other key of a part is passed on to the template.
const KNOWN_PART_KEYS: &str = "type text audio_embeds audio_url closed data file image_embeds image_pil image_url \
    input_audio name prompt_cache_breakpoint refusal thinking uuid video_embeds video_url";

pub struct Reader {
    takes_parts: bool,
    media: Media,
    /// The messages of a response do not pass through pydantic, which is stricter and reorders keys.
    is_responses: bool,
    arguments: ArgumentParser,
}

impl Reader {
    pub fn new(takes_parts: bool, media: Media, is_responses: bool) -> Self {
        Self { takes_parts, media, is_responses, arguments: ArgumentParser::new() }
    }

    pub fn message(&mut self, given: &Field) -> Result<Dict> {
        given.required_dict()?;
        let role = given.get("role").required_str()?;
        let mut message = dict! { "role": role, "content": self.content(given, role)? };
        match role {
            "assistant" => {
                let calls = given.get("tool_calls");
                let calls = calls.items()?.map(|call| self.call(&call)).collect::<Result<Vec<_>>>()?;
                message.extend((!calls.is_empty()).then(|| ("tool_calls", list(calls))));
                if let Some(reasoning) =
                    given.get("reasoning").value().or(given.get("reasoning_content").value())
                {
                    if Dict::of(reasoning).is_some() {
                        return Err(given.get("reasoning").declined("is not text"));
                    }
                    message.extend(["reasoning", "reasoning_content"].map(|name| (name, reasoning.clone())));
                }
            }
            "tool" => message.extend(given.get("tool_call_id").text()?.map(|id| ("tool_call_id", id))),
            "developer" if given.get("tools").is_given() => {
                return Err(given.get("tools").declined("the tools of a message are not rendered here"));
            }
            _ => {}
        }
        for name in ["name", "task"] {
            message.extend(given.get(name).text()?.map(|text| (name, text)));
        }
        Ok(message)
    }

    fn content(&self, message: &Field, role: &str) -> Result<Value> {
        let (mut content, refusal) = (message.get("content"), message.get("refusal"));
        if role == "assistant" && !content.is_true() && refusal.is_true() {
            content = refusal;
        }
        let mut parts = Vec::new();
        match content.value() {
            None => {}
            // By far the most usual case.
            Some(text) if content.as_str().is_some() && role != "system" && !self.takes_parts => {
                return Ok(text.clone());
            }
            Some(_) if content.as_str().is_some() => parts.extend(self.part(&content, role)?),
            Some(_) if !content.is_list() => {
                return Err(content.invalid("expected a string or a list of parts"));
            }
            Some(_)
                if !self.is_responses
                    && content.is_true()
                    && content.items()?.all(|part| is_foreign(&part)) =>
            {
                return Err(content.declined("vLLM mostly refuses a chat's parts if none is of type text"));
            }
            Some(_) => {
                for part in content.items()? {
                    parts.extend(self.part(&part, role)?);
                }
            }
        }

        let texts = parts.iter().filter_map(|part| part.get("text").or(part.get("name"))).cloned();
        if !self.takes_parts {
            // The engine puts the placeholders of all media before the message's text.
            let marker = match self.media {
                Media::Marker(marker)
                    if content.items().is_ok_and(|mut parts| parts.any(|part| is_media(&part))) =>
                {
                    Some(marker.into())
                }
                _ => None,
            };
            Ok(join(marker.into_iter().chain(texts.filter(Value::is_true)), "\n"))
        } else if role == "tool" && parts.iter().all(|part| part.get("text").is_some()) {
            Ok(join(texts, "\n"))
        } else {
            Ok(list(parts))
        }
    }

    fn part(&self, given: &Field, role: &str) -> Result<Option<Dict>> {
        let kind = if given.as_str().is_some() { None } else { Some(given.get("type")) };
        let mut part = match kind
            .map_or(Ok(Some("text")), |kind| given.required_dict().and_then(|_| kind.str()))?
        {
            Some("text") if !is_media(given) => {
                let text = if kind.is_some() { given.get("text") } else { *given }.required_text()?;
                match text.as_str().filter(|text| role == "system" && text.starts_with(BILLING_HEADER)) {
                    None => text_part(text),
                    Some(text)
                        if let Some((_, rest)) = text.split_once('\n')
                            && !rest.is_empty() =>
                    {
                        text_part(rest)
                    }
                    Some(_) => return Ok(None),
                }
            }
            _ if is_media(given) => match (modality(given), self.media) {
                (None, _) => return Err(given.declined("this type of part is not rendered here")),
                (Some(modality), Media::Part) => dict! { "type": modality },
                (Some(_), Media::Marker(marker)) => return Ok(Some(text_part(marker))),
            },
            Some("input_text" | "output_text") => text_part(given.get("text").required_text()?),
            Some("refusal") => text_part(given.get("refusal").required_text()?),
            Some("thinking") => text_part(given.get("thinking").required_text()?),
            Some("tool_reference") => {
                return Ok(Some(
                    dict! { "type": "tool_reference", "name": given.get("name").required_text()? },
                ));
            }
            _ => return Err(given.get("type").invalid("expected text, image_url or another type of part")),
        };
        let is_known = |key: &Value| KNOWN_PART_KEYS.split(' ').any(|known| key.as_str() == Some(known));
        let entries = given.value().and_then(Dict::of).map_or(&[][..], Dict::entries);
        part.extend(entries.iter().filter(|(key, _)| !is_known(key)).cloned());
        Ok(Some(part))
    }

    fn call(&mut self, given: &Field) -> Result<Dict> {
        let (keys, given_function) = (given.required_dict()?, given.get("function"));
        given.get("id").required_str()?;
        if given.get("type").required_str()? != "function" {
            return Err(given.get("type").invalid("expected function"));
        }
        let function_keys = given_function.required_dict()?;
        given_function.get("name").required_str()?;
        let arguments = self.arguments.object(&given_function.get("arguments"))?;

        // A key keeps the place of its first insertion.
        let mut function = if self.is_responses {
            Dict::default()
        } else {
            dict! { "arguments": (), "name": () }
        };
        function.extend(function_keys.entries().iter().cloned());
        function.insert("arguments", arguments.unwrap_or_else(|| Dict::default().into()));
        let mut call = dict! { "id": (), "function": (), "type": () };
        call.extend(keys.entries().iter().cloned());
        call.insert("function", function);
        Ok(call)
    }
}

fn is_foreign(part: &Field) -> bool {
    part.as_str().is_some() || matches!(part.get("type").as_str(), Some("input_text" | "output_text"))
}

/// For a template that does not know that role. All system messages then merge at the front.
pub fn without_developer(mut messages: Vec<Dict>) -> Vec<Dict> {
    for message in messages.iter_mut().filter(|message| message.has_role("developer")) {
        message.insert("role", "system");
    }
    if !messages[1..].iter().any(|message| message.has_role("system")) {
        return messages;
    }
    let text_of = |message: Dict| match message.get("content").cloned().unwrap_or_default() {
        text if text.as_str().is_some() => text,
        parts => join(
            parts.try_iter().into_iter().flatten().filter_map(|part| Dict::of(&part)?.get("text").cloned()),
            "\n",
        ),
    };
    let texts = messages.extract_if(.., |message| message.has_role("system")).map(text_of);
    let merged = dict! { "role": "system", "content": join(texts.filter(Value::is_true), "\n\n") };
    messages.insert(0, merged);
    messages
}
