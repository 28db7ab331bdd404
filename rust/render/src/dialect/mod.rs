//! What each engine does to a request before its template sees it: vLLM 0.36 and SGLang 1.0.

mod chat;
mod completion;
mod media;
mod sglang;
mod vllm;

use std::sync::Arc;

use serde::Deserialize;

pub use self::media::has_media;
use crate::dict::Dict;
use crate::draft::Draft;
use crate::error::{Error, Result};
use crate::field::Field;
use crate::json::{self, MAX_VALUES};
use crate::renderer::Options;
use crate::template::Template;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Vllm,
    Sglang,
}

/// vLLM's `--chat-template-content-format`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum ContentFormat {
    Auto,
    String,
    Openai,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completions,
    Responses,
    Messages,
}

impl Route {
    pub const PATHS: [&str; 4] = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"];

    pub fn from_path(path: &str) -> Result<Self> {
        let mut routes =
            Self::PATHS.iter().zip([Self::Chat, Self::Completions, Self::Responses, Self::Messages]);
        let route = routes.find_map(|(known, route)| (*known == path).then_some(route));
        route.ok_or_else(|| Error::Invalid(format!("route: expected one of {}", Self::PATHS.join(", "))))
    }
}

pub struct Dialect {
    engine: Engine,
    chat_template: Result<Arc<Template>>,
    tool_template: Result<Arc<Template>>,
    special_tokens: Dict,
    default_arguments: Dict,
    excludes_unwanted_tools: bool,
}

impl Dialect {
    pub fn new(options: &Options) -> Result<Self> {
        let compile = |source: &std::result::Result<String, String>| {
            let source = source.as_ref().map_err(|reason| Error::Declined(reason.clone()))?;
            let mut template = Template::new(source, options.engine)?;
            if options.content_format != ContentFormat::Auto {
                template.takes_parts = options.content_format == ContentFormat::Openai;
            }
            Ok(Arc::new(template))
        };
        let object = |name, json: &str| {
            let value = json::parse(json.as_bytes(), &mut { MAX_VALUES }).unwrap_or_default();
            Dict::of(&value).cloned().ok_or_else(|| Error::Invalid(format!("{name}: expected an object")))
        };
        let chat_template = compile(&options.chat_template);
        let is_shared = options.tool_template == options.chat_template;
        Ok(Self {
            engine: options.engine,
            tool_template: if is_shared { chat_template.clone() } else { compile(&options.tool_template) },
            chat_template,
            special_tokens: object("special_tokens", &options.special_tokens)?,
            default_arguments: object("chat_template_kwargs", &options.chat_template_kwargs)?,
            excludes_unwanted_tools: options.exclude_tools_when_tool_choice_none,
        })
    }

    pub fn draft(&self, body: &Field, route: Route, now: i64) -> Result<Draft> {
        match route {
            Route::Completions => return completion::draft(body, self.engine),
            Route::Responses if body.get("previous_response_id").is_given() => {
                return Err(body.get("previous_response_id").declined("only the engine has that response"));
            }
            _ => {}
        }
        let (as_field, arguments) = (body.get("chat_template"), body.get("chat_template_kwargs"));
        // SGLang has no such field, and ignores it.
        let template = if self.engine == Engine::Vllm && as_field.is_given() {
            as_field
        } else {
            arguments.get("chat_template")
        };
        if template.is_given() {
            return Err(template.invalid("a template in a request is never run"));
        }
        match (self.engine, route) {
            (Engine::Vllm, Route::Responses) => vllm::responses::draft(self, body, now),
            (Engine::Vllm, Route::Messages) => vllm::anthropic::draft(self, body, now),
            (Engine::Vllm, _) => vllm::draft(self, body, now),
            (Engine::Sglang, Route::Responses) => sglang::responses::draft(self, body, now),
            (Engine::Sglang, Route::Messages) => {
                Err(Error::Declined("SGLang's /v1/messages is not rendered here".into()))
            }
            (Engine::Sglang, _) => sglang::draft(self, body, now),
        }
    }

    pub fn template_problem(&self) -> Option<&Error> {
        self.chat_template.as_ref().err()
    }

    fn template(&self, has_tools: bool) -> Result<&Template> {
        if has_tools { &self.tool_template } else { &self.chat_template }.as_deref().map_err(Error::clone)
    }
}
