use proptest::prelude::*;
use rekindle_models::{Marker, ReasoningFormat, Tags, Thinking};

use super::*;
use crate::call_format::CallFormat::{self, Hermes, Llama};

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    content: String,
    calls: Vec<(String, String)>,
    called_tools: bool,
}

fn callable(format: CallFormat, enforced: bool) -> Callable {
    Callable { format, names: vec!["add".into(), "add_all".into()], parallel: true, enforced }
}

fn think_tags(thinking: Thinking) -> ReasoningParser {
    let [open, close] = ["<think>", "</think>"].map(|spelling| Marker { spelling, special_token: None });
    ReasoningParser::new(ReasoningFormat::Tags(Tags { open, label: "", close }), thinking)
}

fn parser(format: CallFormat, enforced: bool) -> ReplyParser {
    ReplyParser::new(think_tags(Thinking::Possible), Some(CallParser::new(callable(format, enforced))))
}

fn parse_cut<'a>(mut parser: ReplyParser, cuts: impl IntoIterator<Item = &'a str>) -> Parsed {
    let mut pieces = Vec::new();
    cuts.into_iter().for_each(|text| parser.push(0, text, &mut pieces));
    parser.finish(&mut pieces);
    let mut parsed = Parsed { called_tools: parser.called_tools(), ..Parsed::default() };
    for piece in pieces {
        match piece {
            Piece::Reasoning(text) => parsed.reasoning += &text,
            Piece::Content(text) => parsed.content += &text,
            Piece::Call { name, .. } => parsed.calls.push((name, String::new())),
            Piece::Arguments(text) => parsed.calls.last_mut().unwrap().1 += &text,
        }
    }
    parsed
}

/// Parses `reply` whole and a character at a time.
#[track_caller]
fn check(parser: ReplyParser, reply: &str, reasoning: &str, content: &str, calls: &[(&str, &str)]) {
    let expected = Parsed {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect(),
        called_tools: !calls.is_empty(),
    };
    assert_eq!(parse_cut(parser.clone(), [reply]), expected);
    assert_eq!(parse_cut(parser, reply.split_inclusive(|_| true)), expected);
}

#[test]
fn hermes_calls_follow_reasoning_and_content() {
    let reply = "<think>use <tool_call></think>Adding.\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": \"}</tool_call>\\\"\"}}\n\
                 </tool_call>\n<tool_call>\n{\"name\": \"add_all\", \"arguments\": {}}\n</tool_call>\n";
    let calls = [("add", r#"{"a": "}</tool_call>\""}"#), ("add_all", "{}")];
    for enforced in [false, true] {
        check(parser(Hermes, enforced), reply, "use <tool_call>", "Adding.", &calls);
    }
}

#[test]
fn hermes_calls_are_read_in_the_forms_that_models_write() {
    for reply in [
        r#"<tool_call>{"arguments":{},"name":"add"}</tool_call>"#,
        r#"<tool_call>[{"name": "add", "arguments": {}}]</tool_call>"#,
        r#"<tool_call>{"name": "add", "arguments": "{}"}</tool_call>"#,
        r#"<tool_call>{"name": "add", "parameters": {}}"#,
        r#"<tool_call>{"name": "add"}</tool_"#,
    ] {
        check(parser(Hermes, false), reply, "", "", &[("add", "{}")]);
    }
}

#[test]
fn llama_calls_stand_at_the_start() {
    let reply = r#"{"name": "add", "parameters": {"a": [1]}}; {"name": "add_all", "parameters": {}}"#;
    for enforced in [false, true] {
        check(parser(Llama, enforced), reply, "", "", &[("add", r#"{"a": [1]}"#), ("add_all", "{}")]);
    }
}

#[test]
fn what_only_looks_like_a_call_stays_content() {
    for (format, reply) in [
        (Hermes, "Write <tool_call> and then JSON. "),
        (Hermes, "a <tool_ca"),
        (Hermes, " \n"),
        (Hermes, "<tool_call>[]</tool_call>"),
        (Hermes, r#"<tool_call>[["add", {}]]</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "add", "arguments": {a: 1}}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "add", "arguments": [1]}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "add", "arguments": {"a": "#),
        (Hermes, r#"{"name": "add", "arguments": {}}"#),
        (Llama, r#"{"name": "add"}"#),
        (Llama, r#" {"name": "Ada", "parameters": {}} "#),
        (Llama, r#"Send {"name": "add", "parameters": {}}"#),
    ] {
        check(parser(format, false), reply, "", reply, &[]);
    }
}

#[test]
fn a_broken_call_does_not_hide_the_next() {
    let broken = r#"<tool_call>{"name": "add"</tool_call>"#;
    let reply = format!(r#"{broken} <tool_call>{{"name": "add"}}</tool_call>"#);
    check(parser(Hermes, false), &reply, "", broken, &[("add", "{}")]);
}

#[test]
fn without_parallel_calls_only_the_first_counts() {
    let calls = CallParser::new(Callable { parallel: false, ..callable(Hermes, false) });
    let reply = r#"<tool_call>{"name": "add"}</tool_call><tool_call>{"name": "add_all"}</tool_call>"#;
    check(ReplyParser::new(think_tags(Thinking::Never), Some(calls)), reply, "", "", &[("add", "{}")]);
}

#[test]
fn enforced_arguments_are_passed_on_before_they_end() {
    let (mut parser, mut pieces) = (parser(Hermes, true), Vec::new());
    parser.push(0, "<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1", &mut pieces);
    assert_eq!(pieces[1..], [Piece::Arguments("{\"a\": 1".into())]);
    assert!(!parser.called_tools());
}

/// Replies made of whole and broken markers and calls.
fn replies() -> impl Strategy<Value = String> {
    const PARTS: &[&str] = &[
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<tool_",
        "</",
        r#"{"name": "add", "arguments": {"#,
        r#"{"name": "add", "parameters": {"#,
        r#"<tool_call>{"name": "add_all", "arguments": {"a": 1}}"#,
        r#"{"name": "add_all", "parameters": {}}"#,
        "}}",
        "{",
        "}",
        "[",
        "]",
        "\"",
        "\\",
        ";",
        " ",
        "\n",
        "\u{a0}",
        "é",
        "word",
    ];
    prop::collection::vec(prop::sample::select(PARTS), 0..12).prop_map(|parts| parts.concat())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(20_000))]

    #[test]
    fn any_cut_of_the_stream_gives_the_same_result(
        reply in replies(),
        cuts in prop::collection::vec(any::<bool>(), 1..9),
        format in prop::sample::select(&[Hermes, Llama]),
        thinking in prop::sample::select(&[Thinking::Never, Thinking::Possible, Thinking::Begun]),
        enforced: bool,
    ) {
        let parser = ReplyParser::new(think_tags(thinking), Some(CallParser::new(callable(format, enforced))));
        let mut cuts = cuts.into_iter().cycle();
        let cut = parse_cut(parser.clone(), reply.split_inclusive(|_| cuts.next().unwrap()));
        prop_assert_eq!(cut, parse_cut(parser, [reply.as_str()]));
    }

    #[test]
    fn a_reply_has_valid_calls_or_loses_no_text(reply in replies(), format in prop::sample::select(&[Hermes, Llama])) {
        let parser = ReplyParser::new(think_tags(Thinking::Never), Some(CallParser::new(callable(format, false))));
        let parsed = parse_cut(parser, [reply.as_str()]);
        prop_assert!(!parsed.calls.is_empty() || parsed.content == reply);
        for (_, arguments) in parsed.calls {
            prop_assert!(serde_json::from_str::<serde_json::Value>(&arguments).is_ok_and(|value| value.is_object()));
        }
    }
}
