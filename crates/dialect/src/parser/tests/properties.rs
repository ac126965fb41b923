//! Calls are printed here as each family's template prints them, without the table that the parser follows.

use proptest::prelude::*;
use serde_json::Map;

use super::*;
use crate::format::*;

type Calls = Vec<(&'static str, Map<String, Value>)>;

fn join<T>(items: impl IntoIterator<Item = T>, separator: &str, print: impl Fn(T) -> String) -> String {
    Vec::from_iter(items.into_iter().map(print)).join(separator)
}

fn gemma(value: &Value) -> String {
    match value {
        Value::String(text) => format!("«<|\"|>»{text}«<|\"|>»"),
        Value::Array(items) => format!("[{}]", join(items, ",", gemma)),
        Value::Object(fields) => format!("{{{}}}", join(fields, ",", |(key, value)| format!("{key}:{}", gemma(value)))),
        scalar => scalar.to_string(),
    }
}

fn python(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(on) => if *on { "True" } else { "False" }.into(),
        Value::Array(items) => format!("[{}]", join(items, ", ", python)),
        Value::Object(fields) => {
            format!("{{{}}}", join(fields, ", ", |(key, value)| format!("'{key}': {}", python(value))))
        }
        other => other.to_string(),
    }
}

fn tagged((key, value): (&String, &Value)) -> String {
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Array(_) | Value::Object(_) => value.to_string(),
        scalar => python(scalar),
    };
    format!("<parameter={key}>\n{text}\n</parameter>\n")
}

fn print(format: &CallFormat, calls: &Calls) -> String {
    let each = |separator, print: &dyn Fn(&str, Value) -> String| {
        join(calls, separator, |(name, fields)| print(name, json!(fields)))
    };
    let object = |name: &str, json| format!(r#"{{"name": "{name}", "arguments": {json}}}"#);
    let fields = |json: &Value| json.as_object().unwrap().clone();
    match *format {
        HERMES => each("\n", &|name, json| format!("«<tool_call>»\n{}\n«</tool_call>»", object(name, json))),
        QWEN_TAGS => each("\n", &|name, json| {
            format!("«<tool_call>»\n<function={name}>\n{}</function>\n«</tool_call>»", join(&fields(&json), "", tagged))
        }),
        LLAMA => each("; ", &|name, json| format!(r#"{{"name": "{name}", "parameters": {json}}}"#)),
        GRANITE_3 => format!("«<|tool_call|>»[{}]", each(", ", &object)),
        NEMOTRON_2 => format!("«<TOOLCALL>»[{}]«</TOOLCALL>»", each(", ", &object)),
        MISTRAL_LIST => {
            let with_id = |name: &str, json| format!(r#"{{"name": "{name}", "arguments": {json}, "id": "a1B2c3D4e"}}"#);
            format!("«[TOOL_CALLS]»[{}]", each(", ", &with_id))
        }
        MISTRAL => each("", &|name, json| format!("«[TOOL_CALLS]»{name}«[ARGS]»{json}")),
        MISTRAL_WITH_ID => each("", &|name, json| format!("«[TOOL_CALLS]»{name}«[CALL_ID]»a1B2c3D4e«[ARGS]»{json}")),
        GEMMA_4 => each("", &|name, json| format!("«<|tool_call>»call:{name}{}«<tool_call|>»", gemma(&json))),
        LFM2 => {
            let keyword = |(key, value): (&String, &Value)| format!("{key}={}", python(value));
            let call = |name: &str, json: Value| format!("{name}({})", join(&fields(&json), ", ", keyword));
            format!("«<|tool_call_start|>»[{}]«<|tool_call_end|>»", each(", ", &call))
        }
        HARMONY => each("«<|end|>»«<|start|>»assistant", &|name, json| {
            format!("«<|channel|>»commentary to=functions.{name} «<|constrain|>»json«<|message|>»{json}")
        }),
        _ => panic!("{format:?} has no printer"),
    }
}

/// The punctuation of all syntaxes, and words that look like other values.
fn texts() -> impl Strategy<Value = String> {
    const PARTS: &[&str] = &[
        "\"",
        "'",
        "\\",
        "\\u",
        "\n",
        "\t",
        " ",
        ",",
        ":",
        "=",
        "{",
        "}",
        "[",
        "]",
        "(",
        ")",
        "<",
        ">",
        "|",
        ";",
        "</param",
        "<parameter=a>",
        "</function>",
        "<tool_call>",
        "</think>",
        "true",
        "None",
        "12",
        "é",
        "🔥",
        "word",
    ];
    prop::collection::vec(prop::sample::select(PARTS), 0..8).prop_map(|parts| parts.concat())
}

/// The first letter of a top-level key says whether its value is a string, as a schema would.
fn calls() -> impl Strategy<Value = Calls> {
    let scalars = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-1e30..1e30f64).prop_map(Value::from),
        texts().prop_map(Value::from)
    ];
    let values = scalars.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec(("[a-z_][a-z0-9 -]?[a-z]", inner), 0..3).prop_map(Value::from_iter),
        ]
    });
    let key = |(index, value): (usize, Value)| (format!("{}{index}", if value.is_string() { 's' } else { 'v' }), value);
    let arguments =
        prop::collection::vec(values, 0..4).prop_map(move |values| values.into_iter().enumerate().map(key).collect());
    prop::collection::vec((prop::sample::select(&["add", "add_all"][..]), arguments), 1..4)
}

fn settings() -> impl Strategy<Value = Setting> {
    let strings = Value::from_iter((0..4).map(|index| (format!("s{index}"), json!({"type": "string"}))));
    (prop::sample::select(&ALL[..]), any::<bool>(), any::<bool>()).prop_map(move |(format, has_tokens, enforced)| {
        Setting { has_tokens, enforced, schema: json!({"properties": strings}), ..Setting::of(format) }
    })
}

fn cutter(cuts: Vec<bool>) -> impl FnMut() -> bool {
    let mut cuts = cuts.into_iter().cycle();
    move || cuts.next().unwrap()
}

fn cuts() -> impl Strategy<Value = Vec<bool>> {
    prop::collection::vec(any::<bool>(), 1..9)
}

/// A reply with calls, in which some characters and markers are left out or doubled, and some text is put before.
fn damaged() -> impl Strategy<Value = (Setting, String)> {
    let damage = prop::collection::vec((any::<prop::sample::Index>(), 0..3usize), 0..4);
    let start = prop::sample::select(&["", "", "<think>", "<think>x</think>", "So ", " "][..]);
    (settings(), calls(), start, damage, any::<bool>()).prop_map(|(setting, calls, start, damage, is_cut)| {
        let (reply, mut in_marker) = (print(setting.format, &calls), false);
        let mut units = Vec::from_iter(
            reply
                .split_inclusive(|character| {
                    in_marker ^= matches!(character, '«' | '»');
                    !in_marker
                })
                .map(str::to_owned),
        );
        for (place, times) in damage {
            let unit = place.get_mut(&mut units);
            *unit = unit.repeat(times);
        }
        (
            Setting { end: if is_cut { End::CutShort } else { End::OfTurn }, ..setting },
            start.to_owned() + &units.concat(),
        )
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(10_000))]

    #[test]
    fn any_call_cut_into_any_pieces_parses_back_to_itself(setting in settings(), calls in calls(), cuts in cuts()) {
        let parsed = setting.parse(&print(setting.format, &calls), cutter(cuts));
        let read = parsed.calls.iter().map(|(name, json)| (name.as_str(), serde_json::from_str(json).ok()));
        let written = calls.iter().map(|(name, fields)| (*name, Some(fields.clone())));
        prop_assert_eq!(Vec::from_iter(read), Vec::from_iter(written));
        prop_assert_eq!((parsed.reasoning.as_str(), parsed.content.as_str(), parsed.called_tools), ("", "", true));
    }

    #[test]
    fn a_call_that_is_cut_short_leaves_no_markup(setting in settings(), calls in calls(), end: prop::sample::Index) {
        let reply = print(setting.format, &calls);
        let reply = &reply[..reply.floor_char_boundary(end.index(reply.len()))];
        let reply = reply.rsplit_once('«').filter(|(_, marker)| !marker.contains('»')).map_or(reply, |(before, _)| before);
        let parsed = Setting { end: End::CutShort, thinking: Thinking::Never, ..setting.clone() };
        let setting = if *setting.format == HARMONY { Setting { thinking: Thinking::Possible, ..parsed } } else { parsed };
        let content = setting.parse(reply, || true).content;
        // One bracket is not yet markup.
        prop_assert!(content.trim().len() <= 1, "{content}");
    }

    #[test]
    fn any_cut_of_a_damaged_reply_gives_the_same_result((setting, reply) in damaged(), cuts in cuts()) {
        prop_assert_eq!(setting.parse(&reply, cutter(cuts)), setting.parse(&reply, || false));
    }

    #[test]
    fn a_reply_without_calls_loses_no_text(
        (setting, reply) in damaged().prop_filter("headers are no text", |(setting, _)| *setting.format != HARMONY),
    ) {
        let parsed = Setting { thinking: Thinking::Never, enforced: false, end: End::OfTurn, ..setting }.parse(&reply, || true);
        prop_assert!(!parsed.calls.is_empty() || parsed.content == reply.replace(['«', '»'], ""), "{parsed:?}");
    }
}
