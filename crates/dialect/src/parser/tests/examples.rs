use super::*;
use crate::format::{GEMMA_4, GRANITE_3, HERMES, LFM2, LLAMA, MISTRAL, MISTRAL_LIST, MISTRAL_WITH_ID, QWEN_TAGS};
use crate::{Call, CustomInput};

/// Parses `reply` whole and a character at a time.
#[track_caller]
fn check(setting: &Setting, reply: &str, reasoning: &str, content: &str, calls: &[(&str, &str)]) {
    let expected = Parsed {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect(),
        called_tools: !calls.is_empty() && setting.end == End::OfTurn,
    };
    assert_eq!(setting.parse(reply, || false), expected, "{reply}");
    assert_eq!(setting.parse(reply, || true), expected, "{reply}");
}

fn spelled(format: &'static CallFormat) -> Setting {
    Setting { has_tokens: false, ..Setting::of(format) }
}

#[test]
fn hermes_calls_follow_reasoning_and_content() {
    let reply = "<think>use <tool_call></think>Adding.\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": \"}</tool_call>\\\"\"}}\n\
                 </tool_call>\n<tool_call>\n{\"name\": \"add_all\", \"arguments\": {}}\n</tool_call>\n";
    let calls = [("add", r#"{"a": "}</tool_call>\""}"#), ("add_all", "{}")];
    for enforced in [false, true] {
        check(&Setting { enforced, ..spelled(&HERMES) }, reply, "use <tool_call>", "Adding.", &calls);
    }
}

#[test]
fn calls_are_read_in_the_forms_that_models_write() {
    for (format, reply) in [
        (&HERMES, r#"«<tool_call>»{"arguments":{},"name":"add"}«</tool_call>»"#),
        (&HERMES, r#"«<tool_call>»[{"name": "add", "arguments": {}}]«</tool_call>»"#),
        (&HERMES, r#"«<tool_call>»{"name": "add", "arguments": "{}"}«</tool_call>»"#),
        (&HERMES, r#"«<tool_call>»{"name": "add", "arguments": {}, "id": [1]}«</tool_call>»"#),
        (&HERMES, r#"«<tool_call>»{"name": "add", "arguments": {}«</tool_call>»"#),
        (&HERMES, r#"«<tool_call>»{"name": "add", "parameters": {}}"#),
        (&GRANITE_3, r#"«<|tool_call|>»[{"arguments": {}, "name": "add"}]"#),
        (&GRANITE_3, "«<|tool_call|>»[\n    {\n        \"name\": \"add\",\n        \"arguments\": {}\n    },\n]"),
        (&GRANITE_3, r#"<tool_call>[{"arguments": {}, "name": "add"}]"#),
        (&MISTRAL_LIST, r#"«[TOOL_CALLS]» [{"name": "add", "arguments": {}}]"#),
        (&QWEN_TAGS, "«<tool_call>»<function=add></function>«</tool_call>»"),
        (&LFM2, "«<|tool_call_start|>»[add( )]«<|tool_call_end|>»"),
    ] {
        check(&Setting::of(format), reply, "", "", &[("add", "{}")]);
    }
    check(&spelled(&HERMES), r#"<tool_call>{"name": "add"}</tool_"#, "", "", &[("add", "{}")]);
}

#[test]
fn a_line_end_in_a_json_string_is_escaped() {
    check(
        &Setting::of(&MISTRAL),
        "«[TOOL_CALLS]»add«[ARGS]»{\"a\":\n\"x\ny\"}",
        "",
        "",
        &[("add", "{\"a\":\n\"x\\ny\"}")],
    );
}

#[test]
fn python_s_other_spellings_are_read() {
    let reply = r#"«<|tool_call_start|>»[add(a='it's \'x\'', b="""y"z""", c=(1, -2.5e3,), d='\x41\d\U0001F525', e={1: None},)]"#;
    let arguments = r#"{"a": "it's 'x'", "b": "y\"z", "c": [1, -2.5e3], "d": "\u0041\\d🔥", "e": {"1": null}}"#;
    check(&Setting::of(&LFM2), reply, "", "", &[("add", arguments)]);
}

#[test]
fn a_tagged_value_has_the_type_that_the_schema_gives_it() {
    let optional = |schema| json!({"anyOf": [schema, {"type": "null"}]});
    for (schema, text, value) in [
        (json!({"type": "string"}), "007", r#""007""#),
        (json!({"type": "string"}), " [1]\n", r#"" [1]\n""#),
        (json!({"enum": ["1", "2"]}), "1", r#""1""#),
        (optional(json!({"type": "string"})), "None", "null"),
        (optional(json!({"type": "string"})), "12", r#""12""#),
        (optional(json!({"$ref": "#/$defs/count"})), "123456789012345678901234", "123456789012345678901234"),
        (json!({"type": ["boolean", "string"]}), "True", "true"),
        (json!({"type": "integer"}), "many", r#""many""#),
        (json!({"$ref": "#/properties/a"}), r#"{"b": [1]}"#, r#"{"b": [1]}"#),
    ] {
        let schema = json!({"properties": {"a": schema}, "$defs": {"count": {"type": "integer"}}});
        let reply =
            format!("«<tool_call>»\n<function=add>\n<parameter=a>\n{text}\n</parameter>\n</function>\n«</tool_call>»");
        check(
            &Setting { schema, ..Setting::of(&QWEN_TAGS) },
            &reply,
            "",
            "",
            &[("add", &format!(r#"{{"a": {value}}}"#))],
        );
    }
    let inline = "«<tool_call>»<function=add><parameter=a>x</parameter><parameter=b>\n</parameter></function>";
    check(&Setting::of(&QWEN_TAGS), inline, "", "", &[("add", r#"{"a": "x", "b": ""}"#)]);
}

#[test]
fn a_tagged_call_with_a_mistake_is_read_rightly_or_is_seen_to_be_broken() {
    for (tags, arguments) in [
        ("<parameter=a>\nx</parameter>\n<parameter=b>\n3</parameter>\n</function>", r#"{"a": "x", "b": 3}"#),
        ("<parameter=a>\nx\n</parameter>\n</parameter>", r#"{"a": "x""#),
        ("<a>x</a>", "{"),
    ] {
        check(&Setting::of(&QWEN_TAGS), &format!("«<tool_call>»<function=add>{tags}"), "", "", &[("add", arguments)]);
    }
}

#[test]
fn a_harmony_message_that_is_no_object_stays_content() {
    let reply = "«<|channel|>»commentary to=functions.add«<|message|>»Two please";
    check(&Setting::of(&HARMONY), reply, "", "Two please", &[]);
}

#[test]
fn what_only_looks_like_a_call_stays_content() {
    for (setting, reply) in [
        (spelled(&HERMES), "Write <tool_call> and then JSON. "),
        (spelled(&HERMES), "a <tool_ca"),
        (spelled(&HERMES), " \n"),
        (spelled(&HERMES), "<tool_call>[]</tool_call>"),
        (spelled(&HERMES), r#"<tool_call>[["add", {}]]</tool_call>"#),
        (spelled(&HERMES), r#"<tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#),
        (spelled(&HERMES), r#"<tool_call>{"name": "add", "arguments": {a: 1}}</tool_call>"#),
        (spelled(&HERMES), r#"<tool_call>{"name": "add", "arguments": [1]}</tool_call>"#),
        (spelled(&HERMES), r#"{"name": "add", "arguments": {}}"#),
        (spelled(&LLAMA), r#"{"name": "add"}"#),
        (spelled(&LLAMA), r#" {"name": "Ada", "parameters": {}} "#),
        (spelled(&LLAMA), r#"Send {"name": "add", "parameters": {}}"#),
        // Where a marker is a token, its spelling is only a quotation.
        (Setting::of(&HERMES), r#"<tool_call>{"name": "add", "arguments": {}}</tool_call>"#),
        (Setting::of(&MISTRAL), "[TOOL_CALLS]add[ARGS]{}"),
        (Setting::of(&GEMMA_4), "<|tool_call>call:add{}<tool_call|>"),
    ] {
        check(&setting, reply, "", reply, &[]);
    }
    check(&Setting::of(&MISTRAL), "\u{FDD0}add\u{FDD2}{}", "", "\u{FFFD}add\u{FFFD}{}", &[]);
}

#[test]
fn some_models_may_start_with_a_call_that_lacks_its_tags() {
    let (setting, call) = (Setting { unmarked: true, ..Setting::of(&HERMES) }, r#"{"name": "add", "arguments": {}}"#);
    check(&setting, &format!("<think>So.</think>\n{call}"), "So.", "", &[("add", "{}")]);
    for text in [&format!("Send {call}"), r#"{"name": "Ada", "arguments": {}}"#, r#"{"name": "add"}"#] {
        check(&setting, text, "", text, &[]);
    }
}

#[test]
fn a_broken_call_does_not_hide_the_next() {
    let broken = r#"<tool_call>{"name": "add"</tool_call>"#;
    let second = r#"<tool_call>{"name": "add"}</tool_call>"#;
    check(&spelled(&HERMES), &format!("{broken} {second}"), "", broken, &[("add", "{}")]);
    let reply = format!(r#"<tool_call>{{"name": "add", "arguments": {{"a": 1</tool_call>{second}"#);
    check(&spelled(&HERMES), &reply, "", "", &[("add", r#"{"a": 1"#), ("add", "{}")]);
}

#[test]
fn words_after_a_call_end_the_turn_and_punctuation_does_not() {
    let call = r#"«<tool_call>»{"name": "add", "arguments": {}}«</tool_call>»"#;
    for setting in [Setting::of(&HERMES), spelled(&HERMES)] {
        check(&setting, &format!("So.{call}\nIt is 4.{call}"), "", "So.", &[("add", "{}")]);
        check(&setting, &format!("{call},\n{call}."), "", "", &[("add", "{}"); 2]);
        check(&setting, &format!("{}\n{call}", call.replace("}}", "}}}")), "", "", &[("add", "{}"); 2]);
        check(&setting, &format!("{call}</function>\n{call}"), "", "", &[("add", "{}"); 2]);
        check(&setting, &format!("{call}</ so>{call}"), "", "", &[("add", "{}")]);
        check(&setting, &format!("{call}{}{call}", call.replace("add", "unknown")), "", "", &[("add", "{}")]);
    }
}

#[test]
fn without_parallel_calls_only_the_first_counts() {
    let reply = "«[TOOL_CALLS]»add«[ARGS]»{}«[TOOL_CALLS]»add_all«[ARGS]»{\"a\": 1}";
    check(&Setting { parallel: false, ..Setting::of(&MISTRAL) }, reply, "", "", &[("add", "{}")]);
}

#[test]
fn a_call_that_ends_unclosed_reasoning_counts_and_any_other_is_a_thought() {
    let call = r#"<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"#;
    let setting = spelled(&HERMES);
    check(&setting, &format!("<think>So.\n{call}\n{call}\n"), "So.", "", &[("add", r#"{"a": 1}"#); 2]);
    check(&setting, &format!("<think>So {call} or not"), &format!("So {call} or not"), "", &[]);
    check(&setting, &format!("<think>So {call}</think>No."), &format!("So {call}"), "No.", &[]);
    check(&Setting { end: End::CutShort, ..setting }, &format!("<think>{call}"), call, "", &[]);
}

#[test]
fn a_json_answer_that_is_cut_short_is_kept() {
    let setting = Setting { end: End::CutShort, ..spelled(&LLAMA) };
    check(&setting, r#"{"name": "Ada", "age"#, "", r#"{"name": "Ada", "age"#, &[]);
}

#[test]
fn long_arguments_are_passed_on_before_they_end() {
    let text = "word ".repeat(20);
    for (format, start) in [
        (&HERMES, r#"<tool_call>{"name": "add", "arguments": {"a": ""#),
        (&QWEN_TAGS, "<tool_call><function=add><parameter=a>\n"),
        (&GEMMA_4, r#"<|tool_call>call:add{a:<|"|>"#),
        (&LFM2, "<|tool_call_start|>[add(a='"),
    ] {
        let pieces = spelled(format).parser().push(PLAIN_TOKEN, &format!("{start}{text}"));
        assert_eq!(pieces[1..], [Piece::Arguments(format!(r#"{{"a": "{text}"#))]);
    }
}

/// The call that a client sends back after it has done `respell` to the arguments in `reply`.
fn returned(format: &'static CallFormat, reply: &str, respell: fn(&str) -> String) -> Call {
    let (pieces, _) = Setting::of(format).pieces(reply, || true);
    let Piece::Call { id, name } = &pieces[0] else { panic!("{pieces:?}") };
    Call::new(id, name, respell(&Setting::of(format).parse(reply, || true).calls[0].1))
}

#[test]
fn a_call_that_comes_back_is_spelled_as_the_model_wrote_it() {
    let clients: [fn(&str) -> String; 3] = [
        str::to_owned,
        |text| serde_json::from_str::<Value>(text).unwrap().to_string(),
        |text| serde_json::to_string_pretty(&serde_json::from_str::<Value>(text).unwrap()).unwrap(),
    ];
    for written in [
        r#"{"a": "Zürich, \"x\": y", "b": [1, {}]}"#,
        r#"{"a":"Zürich","b":[1,{"c":null}]}"#,
        r#"{"a": "Z\u00fcrich \ud83d\udd25", "b": "C:\\users"}"#,
        "{\n    \"a\": [\n        1,\n        []\n    ]\n}",
        r#""{\n  \"a\": \"Z\u00fcrich\",\n  \"b\": \"C:\\\\users\\n\"\n}""#,
    ] {
        for client in clients {
            let reply = format!(r#"«<tool_call>»{{"name": "add", "arguments": {written}}}"#);
            assert_eq!(returned(&HERMES, &reply, client).json(), written);
        }
    }
    let with_id = returned(&MISTRAL_WITH_ID, "«[TOOL_CALLS]»add«[CALL_ID]»a1B2c3D4e«[ARGS]»{}", str::to_owned);
    assert_eq!(crate::call_id::short_id(&with_id.id), "a1B2c3D4e");
}

#[test]
fn a_call_from_elsewhere_is_spelled_as_templates_do_and_keeps_its_digits() {
    for sent in [
        r#"{"a":"ü","b":[123456789012345678901234,1.50]}"#,
        r#"{"a": "\u00fc", "b": [123456789012345678901234, 1.50]}"#,
    ] {
        let call = Call::new("call_1", "add", sent);
        assert_eq!(call.json(), r#"{"a": "ü", "b": [123456789012345678901234, 1.50]}"#);
        assert_eq!(call.keywords(), r#"a="ü", b=[123456789012345678901234, 1.50]"#);
    }
}

#[test]
fn a_custom_tool_s_input_is_decoded_as_it_arrives() {
    let mut decoder = CustomInput::default();
    let json = r#"{"input": "a\n\"\\ \ud83d\udd25\u00fc"}"#;
    assert_eq!(String::from_iter(json.split_inclusive(|_| true).map(|text| decoder.push(text))), "a\n\"\\ 🔥ü");
}
