//! `/v1/completions`.

use super::{Engine, vllm};
use crate::draft::{Content, Draft};
use crate::error::Result;
use crate::field::Field;

pub fn draft(body: &Field, engine: Engine) -> Result<Draft> {
    if body.get("suffix").is_given() {
        return Err(body.get("suffix").declined("each model fills in the middle in its own way"));
    }
    if body.get("prompt_embeds").is_true() {
        return Ok(Content::unknown().into());
    }
    let prompt = body.get("prompt");
    let mut batch = prompt.items().ok().map(Iterator::peekable);
    let first =
        batch.as_mut().and_then(|batch| batch.next_if(|first| first.is_list() || first.as_str().is_some()));
    let is_first_of_several = first.is_some() && batch.is_some_and(|rest| rest.len() > 0);
    let content = match first.unwrap_or(prompt) {
        text if first.is_some()
            && let Some(text) = text.as_str() =>
        {
            Content::Text(text.to_owned())
        }
        empty if !empty.is_true() => return Err(empty.invalid("is required, and must not be empty")),
        list if list.is_list() => Content::Ids(ids(&list)?),
        text => Content::Text(text.required_str()?.to_owned()),
    };

    let mut draft = Draft { is_first_of_several, add_special_tokens: true, ..content.into() };
    if engine == Engine::Vllm {
        draft.add_special_tokens = body.get("add_special_tokens").flag()?.unwrap_or(true);
        draft.truncation = vllm::truncation(body, &body.get("max_tokens"))?;
    }
    draft.add_special_tokens &= matches!(draft.content, Content::Text(_));
    Ok(draft)
}

pub fn ids(list: &Field) -> Result<Vec<u32>> {
    let id = |item: Field| {
        let id = item.value().filter(|id| id.is_integer()).and_then(|id| id.as_i64()?.try_into().ok());
        id.ok_or_else(|| item.invalid("expected a token id"))
    };
    list.items()?.map(id).collect()
}
