//! The fields of OpenAI's, vLLM's and Rekindle's own that would change a result, and that a route cannot honour.
//! Ignoring one would give a wrong reply without a word, so it is refused by name.

use std::collections::HashMap;

use serde_json::Value;

use self::Route::{Chat, Context, Decision, Messages, Responses, Text, Tokenize, WrittenContext};
use crate::body::JsonBody;
use crate::error::{ApiError, Result};
use crate::media::{MEDIA_FIELDS, TEXT_ONLY};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    /// What Anthropic's Messages refuses besides all that `Chat` does.
    Messages,
    /// The same for the Responses API.
    Responses,
    Text,
    Tokenize,
    Decision,
    /// Storing a named context, and one whose text the model writes.
    Context,
    WrittenContext,
}

struct Unsupported {
    fields: &'static [&'static str],
    routes: &'static [Route],
    /// As JSON, the values that ask for nothing, besides null, false and empty ones.
    neutral: &'static [&'static str],
    /// Finishes the sentence that starts with the field's name.
    reason: &'static str,
}

const fn refuse(fields: &'static [&'static str], routes: &'static [Route], reason: &'static str) -> Unsupported {
    Unsupported { fields, routes, neutral: &[], reason }
}

const BOTH: &[Route] = &[Chat, Text];
const PER_REQUEST: &str = "is not stored; send it with each request that names the context";
const NOT_FOR_WRITING: &str = "is not supported here; only budget and question guide a summary or notes";
const ONLY_IN_CHAT: &str = "goes with a chat completion; send that to /v1/chat/completions";

const TABLE: &[Unsupported] = &[
    Unsupported {
        neutral: &["-1"],
        ..refuse(&["truncate_prompt_tokens"], BOTH, "is not supported, since a prompt is never cut; shorten the prompt")
    },
    Unsupported {
        neutral: &["-1"],
        ..refuse(&["thinking_token_budget"], BOTH, "is not supported; limit the whole reply with max_tokens")
    },
    refuse(&["use_beam_search"], BOTH, "is not supported; ask for n replies with logprobs, and choose among them"),
    refuse(&["logprob_token_ids"], BOTH, "is not supported; ask for the likeliest tokens, or use /v1/systemone"),
    refuse(&["logits_processors"], BOTH, "is not supported; use logit_bias, bad_words or allowed_token_ids"),
    refuse(&["repetition_detection"], BOTH, "is not supported; use repetition_penalty or max_tokens"),
    refuse(
        &["prompt_embeds", "watermarking", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"],
        BOTH,
        "is not supported; leave it out",
    ),
    refuse(&["return_weight_versions", "moderation"], BOTH, "is not supported; leave it out"),
    refuse(&["suffix"], BOTH, "is not supported; spell the model's infill tokens in a raw prompt"),
    refuse(&["web_search_options"], BOTH, "is not supported; offer a search function in tools"),
    refuse(&["audio"], BOTH, "is not supported, since the model writes only text"),
    refuse(&["audio"], &[Tokenize, Decision, Context], TEXT_ONLY),
    refuse(MEDIA_FIELDS, &[Chat, Text, Tokenize, Decision, Context], TEXT_ONLY),
    refuse(&["assets"], &[Chat, Text, Tokenize, Context], TEXT_ONLY),
    Unsupported {
        neutral: &[r#"["text"]"#],
        ..refuse(&["modalities"], BOTH, "must be [\"text\"], since the model writes only text")
    },
    Unsupported {
        neutral: &[r#""medium""#],
        ..refuse(&["verbosity"], BOTH, "is not supported; ask for the length in a system message")
    },
    Unsupported {
        neutral: &[r#""none""#, r#""auto""#],
        ..refuse(&["function_call"], BOTH, "is not supported; use tools and tool_choice in a chat request")
    },
    refuse(
        &["documents"],
        &[Chat, Text, Tokenize],
        "is not supported; in a chat request send one text as document, or pass them in chat_template_kwargs",
    ),
    refuse(
        &["chat_template"],
        &[Chat, Text, Tokenize],
        "is not supported; render the prompt and send it to /v1/completions",
    ),
    refuse(&["prompt", "echo", "add_special_tokens"], &[Chat], "goes with a raw prompt; send that to /v1/completions"),
    refuse(
        &["messages", "document", "tools", "functions", "chat_template_kwargs", "continue_final_message"],
        &[Text],
        "goes with a chat request; send that to /v1/chat/completions",
    ),
    refuse(&["reasoning_effort"], &[Text], "goes with a chat request; send that to /v1/chat/completions"),
    Unsupported {
        neutral: &[r#""none""#, r#""auto""#],
        ..refuse(&["tool_choice"], &[Text], "goes with a chat request; send that to /v1/chat/completions")
    },
    Unsupported {
        neutral: &["0"],
        ..refuse(&["top_logprobs"], &[Text], "goes with a chat request; here logprobs is the count")
    },
    Unsupported { neutral: &["1"], ..refuse(&["n", "best_of"], &[Messages, Responses], ONLY_IN_CHAT) },
    refuse(
        &["logprobs", "prompt_logprobs", "return_token_ids", "return_prompt_text"],
        &[Messages, Responses],
        ONLY_IN_CHAT,
    ),
    refuse(&["functions", "continue_final_message"], &[Messages], ONLY_IN_CHAT),
    refuse(&["reasoning_effort"], &[Messages], "is not supported here; use thinking and output_config.effort"),
    refuse(
        &["mcp_servers", "container"],
        &[Messages],
        "is not supported; run tools in the client, and offer them in tools",
    ),
    refuse(&["compaction"], &[Messages], "is not supported; ask for a summary in a message"),
    refuse(
        &["context", "document", "files"],
        &[Tokenize],
        "is not counted here; a chat request's usage has its tokens",
    ),
    refuse(&["files"], &[Text], ONLY_IN_CHAT),
    refuse(&["background"], &[Responses], "is not supported; stream the response instead"),
    refuse(&["conversation"], &[Responses], "is not supported; use previous_response_id"),
    refuse(&["prompt"], &[Responses], "is not supported; send its text as instructions or input"),
    refuse(&["context_management"], &[Responses], "is not supported; shorten the input in the client"),
    Unsupported {
        neutral: &[r#""disabled""#],
        ..refuse(&["truncation"], &[Responses], "must be disabled, since a prompt is never cut")
    },
    refuse(&["messages"], &[Responses], "goes with a chat completion; send them as input"),
    refuse(&["functions"], &[Responses], "is not supported; send them as tools"),
    refuse(
        &["max_tokens", "max_completion_tokens"],
        &[Responses],
        "goes with a chat completion; use max_output_tokens",
    ),
    refuse(&["response_format"], &[Responses], "goes with a chat completion; use text.format"),
    refuse(&["reasoning_effort"], &[Responses], "goes with a chat completion; use reasoning.effort"),
    Unsupported { neutral: &["0"], ..refuse(&["top_logprobs"], &[Responses], ONLY_IN_CHAT) },
    refuse(&["return_token_strs"], &[Tokenize], "is not supported; send single ids to /detokenize"),
    refuse(&["document", "files", "messages"], &[Decision], "goes with a chat request; send the text as state"),
    refuse(
        &["document", "documents", "prompt", "input", "state"],
        &[Context],
        "is not stored; send it as text, files or messages",
    ),
    refuse(&["system", "instructions"], &[Context], "is not stored; send it as the first of the messages"),
    refuse(&["functions"], &[Context], "is not supported; send them as tools"),
    refuse(
        &["chat_template", "chat_template_kwargs", "add_special_tokens", "add_generation_prompt"],
        &[Context],
        "is not supported here, since a context is stored with the model's own template and its defaults",
    ),
    refuse(
        &["continue_final_message", "reasoning_effort", "response_format", "structured_outputs", "parallel_tool_calls"],
        &[Context],
        PER_REQUEST,
    ),
    Unsupported { neutral: &[r#""none""#, r#""auto""#], ..refuse(&["tool_choice"], &[Context], PER_REQUEST) },
    refuse(&["truncate_prompt_tokens"], &[Context], "is not supported; use the truncate method with a budget"),
    refuse(&["expires_after", "expires_at"], &[Context], "is not supported; send ttl, in seconds"),
    refuse(&["max_tokens", "max_completion_tokens", "min_tokens", "stop"], &[WrittenContext], NOT_FOR_WRITING),
    refuse(&["temperature", "top_p", "top_k", "min_p", "logit_bias"], &[WrittenContext], NOT_FOR_WRITING),
    refuse(&["frequency_penalty", "presence_penalty", "repetition_penalty"], &[WrittenContext], NOT_FOR_WRITING),
];

pub fn refuse_unsupported(body: &JsonBody, route: Route) -> Result<()> {
    let fields: HashMap<&str, &[u8]> = body.fields()?.collect();
    for row in TABLE.iter().filter(|row| row.routes.contains(&route)) {
        for &name in row.fields {
            let Some(raw) = fields.get(name) else { continue };
            if !serde_json::from_slice(raw).is_ok_and(|value| asks_for_nothing(name, &value, row.neutral)) {
                return Err(ApiError::invalid(name, row.reason));
            }
        }
    }
    Ok(())
}

fn asks_for_nothing(name: &str, value: &Value, neutral: &[&str]) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) if text.is_empty() => true,
        Value::Array(items) if items.is_empty() => true,
        // OpenAI turns its search on with an empty object.
        Value::Object(fields) if fields.is_empty() => name != "web_search_options",
        _ => neutral.contains(&value.to_string().as_str()),
    }
}
