//! Finds pictures, sounds and the like. What they point to is never read.

use crate::dict::Dict;
use crate::field::Field;

/// Each type of part, and what the engine calls it in front of a template. None if that is not known.
const TYPES: [(&str, Option<&str>); 14] = [
    ("image_url", Some("image")),
    ("input_image", Some("image")),
    ("image_embeds", Some("image")),
    ("audio_url", Some("audio")),
    ("input_audio", Some("audio")),
    ("audio_embeds", Some("audio")),
    ("video_url", Some("video")),
    ("video_embeds", Some("video")),
    ("image", None),
    ("image_pil", None),
    ("document", None),
    ("file", None),
    ("input_file", None),
    ("prompt_embeds", None),
];

fn type_of(part: &Dict) -> Option<&'static (&'static str, Option<&'static str>)> {
    // vLLM goes by the keys of a part that has no type, or has a uuid.
    match part.given("type").filter(|_| part.given("uuid").is_none()) {
        Some(given) => TYPES.iter().find(|(name, _)| given.as_str() == Some(name)),
        None => TYPES.iter().find(|(name, _)| part.get(name).is_some()),
    }
}

pub fn is_media(part: &Field) -> bool {
    part.value().and_then(Dict::of).and_then(type_of).is_some()
}

/// "image", "audio" or "video".
pub fn modality(part: &Field) -> Option<&'static str> {
    type_of(Dict::of(part.value()?)?)?.1
}

/// For a request to any route.
pub fn has_media(body: &Field) -> bool {
    fn holds_media(list: &Field) -> bool {
        list.is_list()
            && list.items().is_ok_and(|mut items| {
                items.any(|item| {
                    is_media(&item) || ["content", "output"].iter().any(|key| holds_media(&item.get(key)))
                })
            })
    }
    body.get("prompt_embeds").is_true()
        || holds_media(&body.get("messages"))
        || holds_media(&body.get("input"))
}
