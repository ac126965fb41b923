use proptest::prelude::*;

use super::*;

const SPECIAL: [&str; 9] = [
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|channel>",
    "<channel|>",
    "[THINK]",
    "[/THINK]",
];
const ORDINARY: u32 = 100;

fn marker(spelling: &'static str) -> Marker {
    let token = SPECIAL.iter().position(|&special| special == spelling).map(|id| id as u32);
    Marker { spelling, token, is_special: token.is_some() }
}

fn tags(open: &'static str, label: &'static str, close: &'static str) -> ReasoningFormat {
    ReasoningFormat::Tags(Tags { open: marker(open), label, close: marker(close), around_answer: None })
}

fn think() -> ReasoningFormat {
    tags("<think>", "", "</think>")
}

fn gemma() -> ReasoningFormat {
    tags("<|channel>", "thought", "<channel|>")
}

fn harmony() -> ReasoningFormat {
    let [start, channel, constrain, message, end] = std::array::from_fn(|id| marker(SPECIAL[id]));
    ReasoningFormat::Harmony(Harmony { start, channel, constrain, message, end })
}

/// Parses a reply in which each spelling of a special token is that token, unless a `~` interrupts it. The other
/// tokens have `size` characters.
fn parse(mut parser: ReasoningParser, reply: &str, size: usize, keep_special: bool) -> Separated {
    let (mut parts, mut rest) = (Vec::new(), reply);
    while !rest.is_empty() {
        let special_at = |at: usize| SPECIAL.iter().position(|special| rest[at..].starts_with(special));
        let mut ends = rest.char_indices().map(|(at, _)| at).enumerate().skip(1);
        let end = ends.find(|&(count, at)| count == size || special_at(at).is_some()).map_or(rest.len(), |end| end.1);
        let (token, length) = special_at(0).map_or((ORDINARY, end), |id| (id as u32, SPECIAL[id].len()));
        let text = if token == ORDINARY || keep_special { &rest[..length] } else { "" };
        parts.push(parser.push(token, &text.replace('~', "")));
        rest = &rest[length..];
    }
    parts.push(parser.finish());
    Separated {
        reasoning: parts.iter().map(|part| part.reasoning.as_str()).collect(),
        answer: parts.iter().map(|part| part.answer.as_str()).collect(),
        recipient: parts.iter().find_map(|part| part.recipient.clone()),
        is_recipient_late: parts.iter().any(|part| part.is_recipient_late),
    }
}

#[track_caller]
fn check(format: ReasoningFormat, thinking: Thinking, reply: &str, reasoning: &str, answer: &str) {
    for (size, keep_special) in [(1, false), (3, true), (usize::MAX, false)] {
        let found = parse(ReasoningParser::new(format, thinking), reply, size, keep_special);
        assert_eq!((&*found.reasoning, &*found.answer), (reasoning, answer), "tokens of {size}");
    }
}

#[test]
fn spelled_tags_count_only_at_the_start() {
    check(think(), Thinking::Possible, "\n<think>\nso é\n</think>\n\nYes. ", "so é", "Yes. ");
    check(think(), Thinking::Possible, "<think>cut short </thi", "cut short </thi", "");
    check(think(), Thinking::Possible, " a <think>b</think>", "", " a <think>b</think>");
    check(think(), Thinking::Possible, " <thin", "", " <thin");
    check(think(), Thinking::Begun, "a\n</think>\nb</think>", "a", "b</think>");
    check(think(), Thinking::Never, "<think>a</think>", "", "<think>a</think>");
}

#[test]
fn special_tags_count_anywhere_and_only_as_tokens() {
    let mistral = tags("[THINK]", "", "[/THINK]");
    check(mistral, Thinking::Possible, " [THINK]End with [/~THINK]. [/THINK]Done", "End with [/THINK].", "Done");
    check(mistral, Thinking::Possible, "[~THINK] opens it", "", "[THINK] opens it");
    check(gemma(), Thinking::Possible, "<|channel>thought\nA thought.\n<channel|>Yes", "A thought.", "Yes");
    check(gemma(), Thinking::Never, "<|channel>thought\n<channel|>Yes<channel|>, so", "", "Yes, so");
    check(gemma(), Thinking::Never, "Well. <|channel>thought\nhm<channel|>No", "hm", "Well. No");
    check(gemma(), Thinking::Possible, "<|channel>though not<channel|>", "though not", "");
}

#[test]
fn harmony_s_analysis_channel_is_reasoning() {
    let next = "<|end|><|start|>assistant<|channel|>";
    let reply = format!("<|channel|>analysis<|message|>Say <|e~nd|>.{next}final<|message|>It is <|e~nd|>");
    check(harmony(), Thinking::Possible, &reply, "Say <|end|>.", "It is <|end|>");
    let reply = format!(
        "<|channel|>analysis<|message|>a{next}commentary<|message|>b{next}analysis to=python<|message|>c\
         {next}final <|constrain|>json<|message|>d"
    );
    check(harmony(), Thinking::Possible, &reply, "a\n\nc", "b\n\nd");
    check(harmony(), Thinking::Possible, &format!("<|channel|>analysis<|message|>a{next}fin"), "a", "");
    check(harmony(), Thinking::Never, "At once", "", "At once");
    check(harmony(), Thinking::Possible, "today, no header", "", "today, no header");
    check(harmony(), Thinking::Possible, "to", "", "to");
}

#[test]
fn a_harmony_message_to_a_tool_names_its_recipient() {
    for header in [
        "<|channel|>commentary to=functions.add <|constrain|>json",
        "<|channel|>commentary to=add<|constrain|>json",
        " to=functions.add<|channel|>analysis json",
    ] {
        let reply = format!("{header}<|message|>{{}}");
        let expected = Separated {
            reasoning: String::new(),
            answer: "{}".into(),
            recipient: Some("add".into()),
            is_recipient_late: header.starts_with("<|channel|>"),
        };
        assert_eq!(parse(ReasoningParser::new(harmony(), Thinking::Possible), &reply, 2, false), expected);
    }
}

proptest! {
    #[test]
    fn any_cut_into_tokens_gives_the_same_result(
        parts in prop::collection::vec(
            prop::sample::select(
                [&SPECIAL[..], &["<think>", "</think>", "</", "thought", "analysis", "to=", "t", " ", "\n", "é"]].concat()
            ),
            0..12,
        ),
        format in prop::sample::select(vec![think(), gemma(), harmony()]),
        thinking in prop::sample::select(&[Thinking::Never, Thinking::Possible, Thinking::Begun]),
        size in 1..6usize,
    ) {
        let (parser, reply) = (ReasoningParser::new(format, thinking), parts.concat());
        prop_assert_eq!(parse(parser.clone(), &reply, size, false), parse(parser, &reply, usize::MAX, false));
    }
}
