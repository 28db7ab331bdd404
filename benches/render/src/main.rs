//! Takes chats from their bytes to ids with Dynamo's crates, and prints each one's CPU seconds and length.
//!
//! `python -m benches render` writes the requests, one a line, and runs this.

use std::error::Error;
use std::sync::Arc;

use dynamo_protocols::types::CreateChatCompletionRequest;
use dynamo_renderer::{ChatTemplate, ContextMixins, PromptFormatter};
use dynamo_tokenizers::traits::Encoder;
use dynamo_tokenizers::{CachedTokenizer, FastTokenizer};

/// What Dynamo's own best figures use.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CACHE_BYTES: usize = 256 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [tokenizer, template, requests] = arguments.as_slice() else {
        return Err("usage: kvconductor-render-bench TOKENIZER TEMPLATE REQUESTS".into());
    };
    let config = serde_json::json!({"chat_template": std::fs::read_to_string(template)?});
    // By default it also searches the request for control tokens, which costs time and which vLLM does not do.
    let config = serde_json::from_value::<ChatTemplate>(config)?.with_request_control_tokens_as_text(false);
    let PromptFormatter::OAI(formatter) =
        PromptFormatter::from_parts(config, ContextMixins::default(), false)?;
    let tokenizer = FastTokenizer::from_file(tokenizer)?;
    let special_tokens = tokenizer.special_tokens().to_vec();
    let tokenizer = CachedTokenizer::new(Arc::new(tokenizer), special_tokens, CACHE_BYTES)?.with_extend(true);

    let mut results = Vec::new();
    for body in std::fs::read_to_string(requests)?.lines() {
        let start = cpu_seconds();
        let length = {
            let request: CreateChatCompletionRequest = serde_json::from_slice(body.as_bytes())?;
            tokenizer.encode(&formatter.render(&request)?)?.token_ids().len()
        };
        results.push((cpu_seconds() - start, length));
    }
    println!("{}", serde_json::to_string(&results)?);
    Ok(())
}

fn cpu_seconds() -> f64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is there to be written.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut now) }, 0);
    now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
}
