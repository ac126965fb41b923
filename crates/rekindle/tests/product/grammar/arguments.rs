//! A tool's arguments under its schema, in each syntax.

use std::collections::HashSet;

use rekindle_engine::ArgumentSyntax::{self, Json, Python, Tags};
use rekindle_engine::{Engine, GrammarBuilder, JsonOptions, Result};
use serde_json::{Map, Value, json};

use super::calls::{Call, DELIMITED, QUOTE, SYNTAXES, print, qwen3};

const STRICT: bool = true;
const LENIENT: bool = false;

fn call<'a>(engine: &'a Engine, schema: &Value, syntax: ArgumentSyntax, strict: bool) -> Result<Call<'a>> {
    let options = JsonOptions { lenient: !strict, any_order: !strict, ..JsonOptions::default() };
    Call::new(engine, syntax, |builder| builder.arguments(schema, &options, syntax))
}

fn object(properties: Value, required: &[&str]) -> Value {
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

/// For each key: its schema, valid values and invalid ones. No invalid one reads as a valid one without quotes.
fn parameters() -> Value {
    let place = object(json!({"y": {"type": ["null", "boolean"]}, "x z": {"type": "string"}}), &["y"]);
    json!({
        "city": [{"type": "string", "maxLength": 12}, ["", "Zürich", "a\"b'c\\d", "\n\t<b>\n", "x\n</par", "[1]", "🦀, }"], ["thirteen long"]],
        "days": [{"type": "integer", "minimum": -2, "maximum": 30}, [-2, 0, 30], [31, 1.5, "x", null]],
        "day": [{"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29", "", 7]],
        "-n": [{"type": "integer", "multipleOf": 5}, [0, 15, -20], [7, "x"]],
        "unit": [{"enum": ["c", "cm", "it's", 2, null]}, ["c", "cm", "it's", 2, null], ["m", 3, true]],
        "code": [{"type": "string", "pattern": "^(?!a/)[a-c/\\n]+$"}, ["b/", "a\nb"], ["a/", "d", ""]],
        "exact": [{"type": "boolean"}, [true, false], [null, 1, "yes"]],
        "note": [{"type": ["string", "null"], "minLength": 2}, [null, "nullable", "12"], ["x"]],
        "ratio": [{"type": "number"}, [0.25, -3, 1e-7], ["x", [1]]],
        "tags": [{"type": "array", "items": {"enum": ["a", "ab", true]}, "uniqueItems": true}, [[], ["ab", true, "a"]], [["a", "a"], ["b"], "a"]],
        "paths": [{"type": ["string", "array"], "items": {"type": "string"}, "maxLength": 3}, ["a[", ["", "a\"b'"]], [[1], "abcd"]],
        "place": [place, [{"y": null}, {"y": true, "x z": ""}], [{}, {"y": 1}, {"y": null, "w": 1}]],
        "counts": [{"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 2}, [{}, {"a/b.c": 1, "é": 2}], [{"a": "b"}, {"a": 1, "b": 2, "c": 3}]],
        "any": [{}, [1, "text", null, [[], {"k": [false, "v"]}]], []],
        "nested": [{"$ref": "#"}, [{"city": "", "days": 1}], [{"city": ""}]],
    })
}

#[test]
fn random_arguments_are_accepted_exactly_when_they_are_valid() {
    let (engine, parameters, required) = (qwen3(), parameters(), ["city", "days"]);
    let parameters = parameters.as_object().unwrap();
    let schema = object(parameters.iter().map(|(key, row)| (key.clone(), row[0].clone())).collect(), &required);
    let mut rng = fastrand::Rng::with_seed(1);
    for (syntax, strict) in SYNTAXES.into_iter().flat_map(|syntax| [(syntax, STRICT), (syntax, LENIENT)]) {
        let call = call(&engine, &schema, syntax, strict).unwrap();
        let mut valid_count = 0;
        for _ in 0..200 {
            let (mut members, mut is_valid) = (Vec::new(), true);
            for (key, row) in parameters {
                let is_required = required.contains(&key.as_str());
                let is_wrong = rng.u8(..8) == 0;
                let is_present = if is_required { rng.u8(..20) > 0 } else { rng.u8(..4) == 0 };
                match rng.choice(row[1 + usize::from(is_wrong)].as_array().unwrap()).filter(|_| is_present) {
                    Some(value) => {
                        members.push((key.clone(), value.clone()));
                        is_valid &= !is_wrong;
                    }
                    None => is_valid &= !is_required,
                }
            }
            if rng.u8(..20) == 0 {
                members.push(("cit".to_owned(), json!("")));
                is_valid = false;
            }
            if !strict {
                rng.shuffle(&mut members);
            }
            let text = print(&Map::from_iter(members).into(), syntax);
            assert_eq!(call.accepts(&text), is_valid, "{syntax:?}, strict: {strict}\n{text}");
            valid_count += usize::from(is_valid);
        }
        assert!((50..150).contains(&valid_count), "{valid_count}");
    }
}

#[test]
fn a_random_model_writes_only_what_the_template_prints_for_valid_arguments() {
    let engine = qwen3();
    let list = json!({"type": "array", "items": {"const": 7}, "minItems": 2, "maxItems": 2});
    let schema = object(json!({"a": {"enum": [1, 12]}, "ab": list}), &[]);
    for syntax in [Python, DELIMITED, Tags] {
        let members = [None, Some(1), Some(12)].map(|a| a.map(|a| ("a".to_owned(), json!(a))));
        let valid = members.iter().flat_map(|a| {
            [None, Some(("ab".to_owned(), json!([7, 7])))].map(|ab| Vec::from_iter(a.clone().into_iter().chain(ab)))
        });
        let mut expected = HashSet::from(["{ab:[7,7],a:1}", "{ab:[7,7],a:12}"].map(str::to_owned));
        for members in valid {
            expected.insert(print(&Map::from_iter(members.iter().rev().cloned()).into(), syntax));
            expected.insert(print(&Map::from_iter(members).into(), syntax));
        }
        let call = call(&engine, &schema, syntax, STRICT).unwrap();
        let samples: HashSet<String> = (0..12).map(|seed| call.sample("", seed)).collect();
        assert!(samples.len() > 2 && samples.is_subset(&expected), "{samples:?}");
    }
}

#[test]
fn keys_keep_their_order_unless_the_template_sorts_them_and_none_is_repeated() {
    let engine = qwen3();
    let schema = object(json!({"b": {"const": 1}, "a": {"const": 1}}), &["b", "a"]);
    for syntax in SYNTAXES {
        let text = print(&json!({"a": 1, "b": 1}), syntax);
        assert_eq!(call(&engine, &schema, syntax, STRICT).unwrap().accepts(&text), syntax == DELIMITED);
        let lenient = call(&engine, &schema, syntax, LENIENT).unwrap();
        assert!(lenient.accepts(&text));
        assert!(!lenient.accepts(&print(&json!({"a": 1, "b": 1, "Z": 1}), syntax).replace('Z', "a")));
    }
}

#[test]
fn arguments_may_be_empty_or_have_keys_that_are_not_listed() {
    let engine = qwen3();
    let some = json!({"q": "x", "filter[id]": [1], "n": 2});
    let counted = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "minProperties": 2});
    for syntax in SYNTAXES {
        for (schema, verdicts) in [
            (object(json!({}), &[]), [true, false, false]),
            (json!({"type": "object"}), [true, true, true]),
            (counted.clone(), [false, false, true]),
        ] {
            let call = call(&engine, &schema, syntax, STRICT).unwrap();
            let accepted = [&json!({}), &json!({"n": 1}), &some].map(|value| call.accepts(&print(value, syntax)));
            assert_eq!(accepted, verdicts, "{syntax:?} {schema}");
        }
    }
}

#[test]
fn each_syntax_has_its_own_words_quotes_and_spacing() {
    let engine = qwen3();
    let schema = object(json!({"a": {"type": ["array", "boolean", "null"]}}), &["a"]);
    let tag = |value: &str| format!("<parameter=a>\n{value}\n</parameter>\n");
    for (syntax, text, is_accepted) in [
        (Python, r#"a=[true, None, null, "\u00fc'\n", '\'"\n', {'k': False}]"#, true),
        (Python, "a=[\"\n\"]", false),
        (Python, "a=['it's']", false),
        (Python, "a=[1,2]", false),
        (Python, "a = True", false),
        (Python, "a=[{k: 1}]", false),
        (DELIMITED, "{a:[null,None,{k:true}]}", true),
        (DELIMITED, "{a:True}", false),
        (DELIMITED, "{a: true}", false),
        (DELIMITED, r#"{a:["x"]}"#, false),
        (DELIMITED, &format!("{{a:[{{{QUOTE}k{QUOTE}:1}}]}}"), false),
        (Tags, &tag("true"), true),
        (Tags, &tag("null"), true),
        (Tags, &tag("[True]"), false),
        (Tags, &tag("['x']"), false),
        (Tags, &tag(r#"["\n</parameter>"]"#), true),
    ] {
        assert_eq!(call(&engine, &schema, syntax, STRICT).unwrap().accepts(text), is_accepted, "{text}");
    }
}

#[test]
fn a_raw_string_cannot_end_early_or_pass_for_an_invalid_value_of_another_type() {
    let engine = qwen3();
    let properties = json!({
        "text": {"type": "string"},
        "size": {"type": ["string", "integer"], "minimum": 10},
        "ids": {"type": ["string", "array"], "items": {"type": "integer"}},
    });
    let schema = object(properties, &[]);
    let [strict, lenient] = [STRICT, LENIENT].map(|strict| call(&engine, &schema, Tags, strict).unwrap());
    for (key, text, verdicts) in [
        ("text", "a </parameter>\n</paramete\n<parameter=size>", [true, true]),
        ("text", "a\n</parameter>b", [false, false]),
        ("text", "</parameter>", [false, false]),
        ("size", "10", [true, true]),
        ("size", "5 cm", [true, true]),
        ("size", " 5", [false, true]),
        ("ids", "[1]", [true, true]),
        ("ids", "[null]", [false, true]),
    ] {
        let text = print(&json!({key: text}), Tags);
        assert_eq!([strict.accepts(&text), lenient.accepts(&text)], verdicts, "{text}");
    }
}

#[test]
fn a_raw_string_can_end_long_before_a_large_max_length() {
    let engine = qwen3();
    let schema = object(json!({"a": {"type": ["string", "array"], "maxLength": 100_000}}), &["a"]);
    let call = call(&engine, &schema, Tags, STRICT).unwrap();
    assert_eq!(call.sample("<parameter=a>\nx\n</parameter>", 0), "\n");
}

#[test]
fn what_a_syntax_cannot_write_is_refused_with_its_path_or_skipped() {
    let engine = qwen3();
    let nested = object(json!({"a": object(json!({"k:": {}}), &["k:"])}), &["a"]);
    let keys: Vec<String> = (0..65).map(|index| format!("k{index}")).collect();
    for (syntax, schema, refusal, fallback) in [
        (Python, object(json!({"a=b": {}, "c": {}}), &["a=b"]), r#"at #: the key "a=b""#, json!({"c": 1})),
        (Tags, object(json!({"a>": {}}), &[]), r#"at #: the key "a>""#, json!({})),
        (DELIMITED, nested.clone(), r#"at #/properties/a: the key "k:""#, json!({"a": {}})),
        (Python, json!({"propertyNames": {"pattern": "="}, "minProperties": 1}), "at #: some of its keys", json!({})),
        (Tags, object(json!({"a": {"const": "\n</parameter>"}}), &["a"]), "at #/properties/a: its", json!({"a": "x"})),
        (DELIMITED, json!({"required": keys}), "at #: too many", keys.iter().map(|key| (key.clone(), 1)).collect()),
    ] {
        let error = call(&engine, &schema, syntax, STRICT).err().unwrap().to_string();
        assert!(error.contains(refusal), "{error}");
        assert!(call(&engine, &schema, syntax, LENIENT).unwrap().accepts(&print(&fallback, syntax)), "{schema}");
    }
    for syntax in [Json, Python, Tags] {
        assert!(call(&engine, &nested, syntax, STRICT).unwrap().accepts(&print(&json!({"a": {"k:": 1}}), syntax)));
    }
}

#[test]
fn an_added_token_after_free_text_is_the_marker_and_its_spelling_is_text() {
    let engine = qwen3();
    let tokenizer = &engine.model().tokenizer;
    let marker = tokenizer.token_id("<tool_call>").unwrap();
    assert!(!tokenizer.is_special(marker));
    let mut builder = GrammarBuilder::new(engine.model());
    builder.define("TEXT", "/(?s:.*)/").unwrap();
    let grammar = builder.compile(&format!(r#"TEXT (<[{marker}]> "1" TEXT)?"#)).unwrap();
    let accepts = |pieces: &[&str]| {
        let tokens = Vec::from_iter(pieces.iter().flat_map(|piece| tokenizer.encode_raw(piece, false).unwrap()));
        grammar.clone().after_prefill(&tokens, "").unwrap().is_some()
    };
    for lead in ["", "Hi <"] {
        assert!(accepts(&[lead, "<tool_call>", "1"]) && !accepts(&[lead, "<tool_call>", "2"]));
        assert!(accepts(&[lead, "<tool", "_call>", "2"]));
    }
    // Where the grammar has no place for the marker, the token passes as text.
    assert!(accepts(&["<tool_call>", "1", "<tool_call>", "2"]));
}
