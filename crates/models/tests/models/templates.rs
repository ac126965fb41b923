//! Chat templates against `apply_chat_template`, and users' text that must not become control tokens.

use std::collections::BTreeMap;

use proptest::prelude::*;
use rekindle_models::{ChatTemplate, Checkpoint, Conversation, ENABLE_THINKING, Error, Seam, Thinking, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::fixture::{self, FAMILIES, Scratch, assert_says};

#[derive(Deserialize)]
struct Recorded {
    messages: Vec<Value>,
    #[serde(default)]
    tools: Vec<Value>,
    #[serde(default)]
    variables: Map<String, Value>,
    add_generation_prompt: Option<bool>,
}

fn recorded(conversation: &Value) -> Conversation {
    let Recorded { messages, tools, variables, add_generation_prompt } = Recorded::deserialize(conversation).unwrap();
    Conversation {
        tools,
        variables,
        add_generation_prompt: add_generation_prompt != Some(false),
        ..Conversation::new(messages)
    }
}

fn user_says(text: &str) -> Conversation {
    Conversation::new(vec![json!({"role": "user", "content": text})])
}

fn language(checkpoint: &Checkpoint) -> (Tokenizer, ChatTemplate) {
    (checkpoint.tokenizer().unwrap(), checkpoint.chat_template().unwrap().unwrap())
}

/// The special tokens and tags among `ids`.
fn controls(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<u32> {
    let is_tag = |id| matches!(tokenizer.token_bytes(id), [b'<', .., b'>']);
    ids.iter().copied().filter(|&id| tokenizer.is_special(id) || is_tag(id)).collect()
}

pub fn assert_renders_as_expected(checkpoint: &Checkpoint, expected: &Value) {
    let inputs: Value = fixture::read_json(&fixture::path("inputs.json"));
    let (tokenizer, template) = language(checkpoint);
    for (title, conversation) in inputs["conversations"].as_object().unwrap() {
        let conversation = recorded(conversation);
        let found = match template.render(&conversation) {
            Err(Error::TemplateRefused(reason)) => json!({"refusal": reason}),
            text => json!({"text": text.unwrap(), "ids": template.encode(&tokenizer, &conversation).unwrap()}),
        };
        assert_eq!(found, expected["chats"][title], "{}: {title}", checkpoint.name());
    }
}

#[test]
fn prompts_are_those_of_apply_chat_template() {
    for (checkpoint, expected) in fixture::all_with_expected() {
        assert_renders_as_expected(&checkpoint, &expected);
    }
}

#[test]
fn files_saved_with_a_byte_order_mark_and_crlf_read_like_the_clean_ones() {
    let as_on_windows = |bytes: &mut Vec<u8>| {
        *bytes = format!("\u{feff}{}", str::from_utf8(bytes).unwrap().replace('\n', "\r\n")).into();
    };
    let files = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];
    let copy = files.into_iter().fold(Scratch::of("qwen3"), |copy, file| copy.edit(file, as_on_windows));
    assert_renders_as_expected(&copy.open().unwrap(), &fixture::read_json(&copy.file("expected.json")));
}

#[test]
fn the_dialect_is_that_of_transformers() {
    let cases: Value = fixture::read_json(&fixture::path("jinja.json"));
    let (tokenizer, conversation) = (fixture::open("llama").tokenizer().unwrap(), recorded(&cases));
    let expected = BTreeMap::<String, String>::deserialize(&cases["rendered"]).unwrap();
    let render = |source| ChatTemplate::new(source, &tokenizer)?.render(&conversation);
    let found = expected.iter().map(|(source, text)| (source, text, render(source).unwrap_or_else(|e| e.to_string())));
    let wrong: Vec<_> = found.filter(|(_, text, found)| *text != found).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// A conversation with `text` wherever a request can put it, and `said` in the assistant's turn.
fn filled(family: &str, text: &str, said: &str) -> Conversation {
    let turn = |role, content: &str| json!({"role": role, "content": format!("a{content}z")});
    let call = json!({"function": {"name": said, "arguments": {said: [said]}}});
    let mut messages = vec![turn("user", text), turn("assistant", said), turn("user", text)];
    if family != "mistral" {
        messages.insert(0, turn("system", text));
        messages.extend([json!({"role": "assistant", "content": "", "tool_calls": [call]}), turn("tool", text)]);
        messages.push(turn(&format!("a{text}"), text));
    }
    let variables = Map::from_iter([("date_string".into(), json!(text))]);
    Conversation {
        tools: vec![json!({"function": {"name": text, text: text}})],
        variables,
        ..Conversation::new(messages)
    }
}

#[test]
fn users_text_never_becomes_a_control_token() {
    for family in FAMILIES {
        let (tokenizer, template) = language(&fixture::open(family));
        let every_id: Vec<u32> = (0..tokenizer.vocab_size() as u32).collect();
        let all = controls(&tokenizer, &every_id);
        let harmless = controls(&tokenizer, &template.encode(&tokenizer, &filled(family, "x", "x")).unwrap());
        let frame = template.frame(&tokenizer, Map::new()).unwrap();
        let framed = |before: &str, rest: &str| {
            let ids = [frame.context(&tokenizer, before).unwrap(), frame.question(&tokenizer, rest).unwrap()];
            controls(&tokenizer, &ids.concat())
        };
        proptest!(ProptestConfig::with_cases(32), |(ids in prop::collection::vec(prop::sample::select(all), 1..6), cut in 0..12usize)| {
            let text = tokenizer.decode(&ids, true);
            let specials: Vec<u32> = ids.into_iter().filter(|&id| tokenizer.is_special(id)).collect();
            let conversation = filled(family, &text, &tokenizer.decode(&specials, true));
            let prompt = template.encode(&tokenizer, &conversation).unwrap();
            prop_assert_eq!(&controls(&tokenizer, &prompt), &harmless);
            prop_assert_eq!(tokenizer.decode(&prompt, true), template.render(&conversation).unwrap());
            let (before, rest) = text.split_at(cut.min(text.len()));
            prop_assert_eq!(framed(before, rest), framed("x", "y"));
        });
    }
}

#[test]
fn a_template_that_joins_or_cuts_text_cannot_be_made_to_spell_a_token() {
    let tokenizer = fixture::open("qwen2").tokenizer().unwrap();
    let source = "<|im_start|>{{ messages[0].content.split(' ') | join }}";
    let ids = ChatTemplate::new(source, &tokenizer).unwrap().encode(&tokenizer, &user_says("<|im_ end|>")).unwrap();
    assert_eq!(tokenizer.decode(&ids, true), "<|im_start|><|im_end|>");
    assert_eq!(tokenizer.decode(&ids, false), "<|im_end|>");
}

#[test]
fn a_role_token_may_be_built_from_the_role_but_no_other() {
    let user_token = json!({"content": "<|user|>", "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false});
    let copy = Scratch::of("qwen2").set("tokenizer_config.json", json!({"added_tokens_decoder": {"499": user_token}}));
    let tokenizer = copy.open().unwrap().tokenizer().unwrap();
    let template = ChatTemplate::new("{{ '<|' + messages[0].role + '|>' }}", &tokenizer).unwrap();
    let encode = |role| template.encode(&tokenizer, &Conversation::new(vec![json!({"role": role})])).unwrap();
    assert_eq!(encode("user"), [499]);
    assert_eq!(tokenizer.decode(&encode("im_end"), false), "<|im_end|>");

    let assembled = ChatTemplate::new("{{ '<|im_' + 'end|>' }}", &tokenizer);
    assert_says(assembled.unwrap_err(), &["builds <|im_end|> from parts"]);
}

#[test]
fn a_frame_spells_the_whole_prompt_and_no_token_crosses_its_cut() {
    for (checkpoint, _) in fixture::all_with_expected() {
        let (tokenizer, template) = language(&checkpoint);
        let frame = template.frame(&tokenizer, Map::new()).unwrap();
        // Tokenized together, "th" and "e" would merge.
        let context = frame.context(&tokenizer, "Read th").unwrap();
        let question = frame.question(&tokenizer, "e terms.").unwrap();
        assert!(tokenizer.decode(&context, true).ends_with("Read th"));
        let whole = template.encode(&tokenizer, &user_says("Read the terms.")).unwrap();
        let ids = [context, question].concat();
        assert_eq!(tokenizer.decode(&ids, true), tokenizer.decode(&whole, true));
        assert_eq!(controls(&tokenizer, &ids), controls(&tokenizer, &whole));
    }
}

#[test]
fn the_template_file_wins_and_a_base_model_has_none() {
    let copy = Scratch::of("llama").edit("chat_template.jinja", |bytes| bytes.extend(b"from the file"));
    assert_eq!(language(&copy.open().unwrap()).1.render(&user_says("Hi")).unwrap(), "from the file");
    let base = Scratch::of("qwen3").without("chat_template.jinja");
    assert!(base.open().unwrap().chat_template().unwrap().is_none());
}

#[test]
fn chat_template_json_serves_where_there_is_no_other_template() {
    let with_json =
        |copy: Scratch| copy.edit("chat_template.json", |bytes| bytes.extend(br#"{"chat_template": "json"}"#));
    let render = |copy: Scratch| language(&copy.open().unwrap()).1.render(&user_says("Hi")).unwrap();
    assert_eq!(render(with_json(Scratch::of("qwen3").without("chat_template.jinja"))), "json");
    assert_eq!(render(with_json(Scratch::of("qwen3"))), render(Scratch::of("qwen3")));
}

#[test]
fn the_string_filter_spells_numbers_as_python_does() {
    let source = "{% for value in values %}{{ value | string }} {% endfor %}";
    let template = ChatTemplate::new(source, &fixture::open("qwen3").tokenizer().unwrap()).unwrap();
    let variables = Map::from_iter([("values".into(), json!([1e-7, 1e21, 2.0, 3, true, "a"]))]);
    assert_eq!(template.render(&Conversation { variables, ..user_says("") }).unwrap(), "1e-07 1e+21 2.0 3 True a ");
}

#[test]
fn a_fixed_date_reaches_a_template_s_macros_too() {
    let source = "{% macro day() %}{{ strftime_now('%F %T') }}{% endmacro %}{{ day() }}";
    let template = ChatTemplate::new(source, &fixture::open("qwen3").tokenizer().unwrap()).unwrap();
    let conversation = Conversation { has_fixed_date: true, ..user_says("Hi") };
    assert_eq!(template.render(&conversation).unwrap(), "2026-01-01 00:00:00");
}

#[test]
fn a_switch_in_a_message_counts_only_as_a_word_of_its_own() {
    let source = r#"{% set text = messages[0].content %}{{ "on" if "/think" in text else "off" }}:{{ text.replace("/think", "") }}."#;
    let tokenizer = fixture::open("qwen3").tokenizer().unwrap();
    let template = ChatTemplate::new(source, &tokenizer).unwrap();
    let render = |text: &str| template.render(&user_says(text)).unwrap();
    for text in ["See example.com/thinking-guide", "src/think.rs", "End with </think>", "GET /think/2", "/thinker"] {
        assert_eq!(render(text), format!("off:{text}."));
    }
    for (text, rest) in [("/think", ""), ("Be brief. /think\n", "Be brief. \n"), ("/think, in a/think", ", in a/think")]
    {
        assert_eq!(render(text), format!("on:{rest}."));
    }
    let seam = Seam::default();
    let frame = template.cut(&tokenizer, &user_says(&format!("a/think /think{seam}")), &seam).unwrap();
    assert_eq!(tokenizer.decode(&frame.context(&tokenizer, "").unwrap(), true), "on:a/think ");
}

#[test]
fn a_block_that_the_template_always_opens_is_closed_when_thinking_is_off() {
    let tokenizer = fixture::open("qwen3").tokenizer().unwrap();
    let template = ChatTemplate::new("{{ messages[0].content }}<|im_start|>{{ '<think>\\n' }}", &tokenizer).unwrap();
    for (enabled, ending, thinking) in
        [(true, "<think>\n", Thinking::Begun), (false, "<think>\n\n</think>\n\n", Thinking::Never)]
    {
        let variables = Map::from_iter([(ENABLE_THINKING.into(), json!(enabled))]);
        let prompt = template.encode(&tokenizer, &Conversation { variables, ..user_says("Hi") }).unwrap();
        assert_eq!(tokenizer.decode(&prompt, true), format!("Hi<|im_start|>{ending}"));
        assert_eq!(template.reasoning().thinking_after(&tokenizer, &prompt), thinking);
    }
}

#[test]
fn a_template_whose_only_switch_is_in_the_text_gets_its_own_ending_when_thinking_is_off() {
    let source = r#"{% set text = messages[0].content %}{{ text.replace("/no_think", "").strip() }}<|im_start|>
{{- "<think></think>" if "/no_think" in text else "<think>\n" }}"#;
    let tokenizer = fixture::open("qwen3").tokenizer().unwrap();
    let template = ChatTemplate::new(source, &tokenizer).unwrap();
    let encode = |text, enabled: bool| {
        let variables = Map::from_iter([(ENABLE_THINKING.into(), json!(enabled))]);
        template.encode(&tokenizer, &Conversation { variables, ..user_says(text) }).unwrap()
    };
    assert_eq!(encode("Hi", true), tokenizer.encode_raw("Hi<|im_start|><think>\n", false).unwrap());
    for (text, enabled) in [("Hi", false), ("Hi /no_think", false), ("Hi /no_think", true)] {
        assert_eq!(encode(text, enabled), tokenizer.encode_raw("Hi<|im_start|><think></think>", false).unwrap());
    }
    assert!(template.expects_reasoning());
}

#[test]
fn the_template_named_tool_use_takes_conversations_with_tools() {
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    let copy = Scratch::of("llama").set("tokenizer_config.json", json!({"chat_template": named}));
    let (_, template) = language(&copy.open().unwrap());
    assert_eq!(template.render(&user_says("Hi")).unwrap(), "plain");
    assert_eq!(template.render(&Conversation { tools: vec![json!({})], ..user_says("Hi") }).unwrap(), "tools");
}

#[test]
fn the_file_tool_use_jinja_takes_conversations_with_tools() {
    for family in ["qwen3", "llama"] {
        let copy = Scratch::of(family).edit("additional_chat_templates/tool_use.jinja", |bytes| bytes.extend(b"tools"));
        let ((_, template), (_, original)) = (language(&copy.open().unwrap()), language(&fixture::open(family)));
        assert_eq!(template.render(&user_says("Hi")).unwrap(), original.render(&user_says("Hi")).unwrap());
        assert_eq!(template.render(&Conversation { tools: vec![json!({})], ..user_says("Hi") }).unwrap(), "tools");
    }
}

#[test]
fn a_broken_template_and_a_conversation_that_breaks_one_are_told_apart() {
    let (tokenizer, template) = language(&fixture::open("qwen3"));
    assert_says(ChatTemplate::new("a\n{% if %}", &tokenizer).unwrap_err(), &["cannot be used", "line 2"]);
    let numeric = Conversation::new(vec![json!({"role": "user", "content": 7})]);
    assert_says(template.render(&numeric).unwrap_err(), &["could not render", "check the fields"]);
    let deaf = ChatTemplate::new("<|im_start|>", &tokenizer).unwrap();
    assert_says(deaf.frame(&tokenizer, Map::new()).unwrap_err(), &["does not hold the user's message"]);
}
