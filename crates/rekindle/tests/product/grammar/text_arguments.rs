//! A custom tool's input under a pattern or a grammar, in each syntax.

use rekindle_engine::{ArgumentSyntax, Engine, Result, TextConstraint};
use serde_json::{Value, json};

use super::calls::{Call, SYNTAXES, print, qwen3};

/// Its lines run up to a line end, and it may end with one, which is where a lexer that never backtracks goes wrong.
const MEMO: &str = r#"
start: "MEMO" LF entry+ "END" LF?  // The last line end is optional.
?entry: "to " /.+/ LF -> address
      # A quotation may be empty.
      | (">" | "\\") /(.*)/ LF
      | /<.*/ LF

%import common.LF
"#;

const LISTS: &str = r#"
start: value
value: "[" [value ("," value)*] "]" | TEXT | INT | "nil"i
TEXT: "\"" ("a".."c" | "\n" | "é")~0..2 "\x22"
%import common (INT, WS_INLINE)
%ignore WS_INLINE
"#;

fn call<'a>(engine: &'a Engine, text: TextConstraint, syntax: ArgumentSyntax) -> Result<Call<'a>> {
    Call::new(engine, syntax, |builder| builder.text_argument("input", text, syntax))
}

#[track_caller]
fn assert_verdicts(constraint: TextConstraint, valid: &[&str], invalid: &[&str]) {
    let engine = qwen3();
    for syntax in SYNTAXES {
        let call = call(&engine, constraint, syntax).unwrap();
        for text in valid.iter().chain(invalid) {
            let arguments = print(&json!({"input": text}), syntax);
            assert_eq!(call.accepts(&arguments), valid.contains(text), "{syntax:?}\n{arguments}");
        }
    }
}

#[test]
fn a_random_text_is_accepted_exactly_when_its_lines_follow_the_grammar() {
    let is_memo = |text: &str| {
        let Some(entries) = text.strip_prefix("MEMO\n") else { return false };
        let entries = entries.strip_suffix('\n').unwrap_or(entries).strip_suffix("\nEND");
        let is_entry = |line: &str| line.starts_with(['>', '\\', '<']) || (line.starts_with("to ") && line.len() > 3);
        entries.is_some_and(|entries| entries.split('\n').all(is_entry))
    };
    let mut rng = fastrand::Rng::with_seed(1);
    let mut texts = Vec::new();
    for _ in 0..150 {
        let mut text = "MEMO\n".to_owned();
        for _ in 0..rng.u8(..4) {
            text += rng.choice(["to ", "to ", ">", ">", "\\", "<", ""]).unwrap();
            let pieces = ["n", "\"", "'", "\\", "\t", "\r", "é", "🦀", "/", "\n", "END"];
            text.extend((0..rng.u8(..4)).map(|_| rng.choice(pieces).unwrap()).chain(["\n"]));
        }
        texts.push(text + rng.choice(["END", "END", "END\n", "END\n", "END\n\n", ""]).unwrap());
    }
    let (valid, invalid): (Vec<&str>, Vec<&str>) = texts.iter().map(String::as_str).partition(|text| is_memo(text));
    assert!(valid.len() > 30 && invalid.len() > 30, "{}", valid.len());
    assert_verdicts(TextConstraint::Grammar(MEMO), &valid, &invalid);
}

#[test]
fn a_recursive_grammar_with_ignored_text_is_enforced() {
    let valid = ["[]", " [ 12,\t[NiL, \"é\n\"],[[\"\"]] ] ", "7"];
    assert_verdicts(
        TextConstraint::Grammar(LISTS),
        &valid,
        &["", "[[]", "[1 2]", "\"a b\"", "\"abc\"", "n il", "[]\n"],
    );
}

#[test]
fn a_pattern_and_gbnf_are_enforced() {
    let pattern = TextConstraint::Regex(r#"(?!""\n)["\\]{2}\n?|"#);
    assert_verdicts(pattern, &["\"\\", "\\\\\n", ""], &["\"", "\"\"\n", "\\n"]);
    let gbnf = TextConstraint::Grammar(r#"root ::= "\"" root "\\" | [^a-z]"#);
    assert_verdicts(gbnf, &["\n", "\"\"é\\\\"], &["n", "\"\n"]);
}

#[test]
fn escapes_count_as_the_characters_that_they_stand_for() {
    let engine = qwen3();
    let call = call(&engine, TextConstraint::Grammar(MEMO), ArgumentSyntax::Json).unwrap();
    assert!(call.accepts(r#"{"input":"MEMO\u000a\u003e\ud83e\udd80\/\nEND"}"#));
    assert!(!call.accepts(r#"{"input":"MEMO\n>a\u000Ab\nEND"}"#));
}

#[test]
fn a_random_model_writes_a_string_that_matches_once_it_is_decoded() {
    let engine = qwen3();
    let grammar = TextConstraint::Grammar(r#"start: /["\\é]{1,3}/ "\n" "\t"?"#);
    let call = call(&engine, grammar, ArgumentSyntax::Json).unwrap();
    for seed in 0..6 {
        let arguments: Value = serde_json::from_str(&call.sample("", seed)).unwrap();
        let (line, rest) = arguments["input"].as_str().unwrap().split_once('\n').unwrap();
        assert!((1..=3).contains(&line.chars().count()) && line.chars().all(|character| "\"\\é".contains(character)));
        assert!(["", "\t"].contains(&rest));
    }
}

#[test]
fn a_text_between_tags_cannot_have_the_end_tag() {
    let engine = qwen3();
    let arguments = |syntax| print(&json!({"input": "MEMO\n</parameter>\nEND"}), syntax);
    for syntax in SYNTAXES {
        let call = call(&engine, TextConstraint::Grammar(MEMO), syntax).unwrap();
        assert_eq!(call.accepts(&arguments(syntax)), syntax != ArgumentSyntax::Tags);
    }
    let error = call(&engine, TextConstraint::Regex("a\n</parameter>"), ArgumentSyntax::Tags).err().unwrap();
    assert!(error.to_string().contains("each match has a line with </parameter>"), "{error}");
}

#[test]
fn what_cannot_be_carried_over_is_refused_by_name() {
    let engine = qwen3();
    let many_classes = format!("start: {}", r"/\w/ ".repeat(6000));
    for (source, cause) in [
        ("start: a\na: %json {}", "line 2: %json is not supported"),
        ("%declare A\nstart: A", "%declare is not supported"),
        ("start: <[497]>", "a special token"),
        ("root ::= <[497]>", "cannot name tokens"),
        ("start: a\na[lazy]: /.*/", "such as lazy"),
        ("start: A\nA: /a+/ & /aa/", "the operator &"),
        ("start: A\nA: ~/a/", "the operator ~"),
        ("start: list{\"a\"}", "a template"),
        ("start: a::0", "a parametric rule"),
        ("%import python.NAME\nstart: NAME", "only from common"),
        ("%import common.NAME\nstart: NAME", "common has no terminal NAME"),
        ("start: /a(?=b)/", "a look-around"),
        ("start: /(a)\\1/", "a backreference"),
        ("start: WORD", "WORD is not defined"),
        ("start: \"a\"\nstart: \"b\"", "start is defined twice"),
        ("start: \"a", "not closed"),
        ("start: (\"a\"", "expected )"),
        ("", "start is not defined"),
        (&format!("start: {}", "(".repeat(100_000)), "nested more than 64"),
        (&many_classes, "too large"),
    ] {
        let error = call(&engine, TextConstraint::Grammar(source), ArgumentSyntax::Json).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
