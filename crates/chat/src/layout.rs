//! The Lark rules that put a reply together from its reasoning, its calls and its answer.

use rekindle_dialect::format::{HARMONY, LLAMA};
use rekindle_dialect::{CallFormat, Markers};
use rekindle_engine::Model;
use rekindle_models::{ChatTemplate, Harmony, Marker, ReasoningFormat, Tags, Thinking};
use serde_json::json;

/// Llama 3 may start a call with this token.
const PYTHON_TAG: &str = "<|python_tag|>";

/// How the model marks the parts of this reply.
pub(crate) struct Markup {
    pub calls: &'static CallFormat,
    pub markers: Markers,
    /// See [`Callable::unmarked`](rekindle_dialect::Callable).
    pub unmarked: bool,
    pub other_open: Option<&'static str>,
    pub reasoning: ReasoningFormat,
    pub thinking: Thinking,
}

/// What a reply may be, as Lark expressions.
pub(crate) struct Parts<'a> {
    /// Each tool's name and arguments.
    pub calls: Vec<(&'a str, String)>,
    pub parallel: bool,
    pub answer: Option<String>,
    /// The answer may be any text.
    pub free_text: bool,
}

/// Names and bodies.
type Rules = Vec<(String, String)>;

impl Markup {
    /// The rules around `parts`, and the expression for a whole reply.
    pub fn rules(&self, parts: Parts, model: &Model) -> (Rules, String) {
        let mut rules = vec![("TEXT".to_owned(), "/(?s:.*)/".to_owned())];
        let start = match self.reasoning {
            ReasoningFormat::Harmony(harmony) => self.harmony(harmony, parts, model, &mut rules),
            // Reasoning is free text too. Its calls are held to their schemas, since they count if the reply ends there.
            ReasoningFormat::Tags(Tags { open, close, .. }) if parts.free_text && self.thinking != Thinking::Never => {
                let text = self.after_reasoning(parts, model, &mut rules);
                let open = open.token.filter(|_| self.thinking == Thinking::Possible).map(|id| format!("<[{id}]>?"));
                let after_block = close.token.map(|id| format!("| {text}? <[{id}]> {text}"));
                format!("{} ({text} {})", open.unwrap_or_default(), after_block.unwrap_or_default())
            }
            ReasoningFormat::Tags(tags) => {
                let reasoning = self.reasoning_block(tags, model, &mut rules);
                format!("{reasoning} {}", self.after_reasoning(parts, model, &mut rules))
            }
            ReasoningFormat::None => self.after_reasoning(parts, model, &mut rules),
        };
        (rules, start)
    }

    /// The expression for all that precedes a constrained answer or a forced call.
    fn reasoning_block(&self, Tags { open, close, .. }: Tags, model: &Model, rules: &mut Rules) -> String {
        const THOUGHT: &str = r"thought /\n{1,2}/?";
        let block = match self.thinking {
            Thinking::Never => return String::new(),
            // A model that does not reason would use the block to escape the constraint.
            Thinking::Possible if !model.chat_template().is_ok_and(ChatTemplate::expects_reasoning) => {
                return String::new();
            }
            Thinking::Possible => format!("({} {THOUGHT})?", expression(open)),
            Thinking::Begun | Thinking::Continued => THOUGHT.to_owned(),
        };
        rules.push(text_until("thought", "TEXT", close.token, expression(close)));
        block
    }

    fn after_reasoning(
        &self,
        Parts { calls, parallel, answer, free_text }: Parts,
        model: &Model,
        rules: &mut Rules,
    ) -> String {
        let (format, literal) = (self.calls, |text: &str| self.markers.expression(text));
        let mut ways = Vec::from_iter(answer);
        if calls.is_empty() {
            ways.extend(free_text.then(|| "TEXT".to_owned()));
            return any_of(ways);
        }
        let call = |(name, arguments): &(&str, String)| {
            let head = literal(&[format.before_name, name, format.after_name].concat());
            format!("{head} {arguments} {}", literal(format.after_arguments))
        };
        rules.push(("call".to_owned(), any_of(calls.iter().map(call))));
        if *format == LLAMA {
            let tag = Marker::new(PYTHON_TAG, &model.tokenizer).token.map(|id| format!("<[{id}]>? "));
            ways.push(format!("{}call", tag.unwrap_or_default()));
            ways.extend(free_text.then(|| r"/\s*[^{\s](?s:.*)/".to_owned()));
            return any_of(ways);
        }
        let more = format.separator.filter(|_| parallel).map(|separator| format!("({} call)*", literal(separator)));
        let [open, before, after] = [format.open, format.before_calls, &format.after_calls.concat()].map(literal);
        rules.push(("block".to_owned(), format!("{before} call {} {after}", more.unwrap_or_default())));
        rules.push(text_until("own_lead", "TEXT", self.markers.token(format.open), open.clone()));
        rules.extend(self.other_open.map(|other| text_until("other_lead", "TEXT", None, literal(other))));
        rules.push(("lead".to_owned(), self.other_open.map_or("own_lead", |_| "own_lead | other_lead").to_owned()));
        let later = if parallel { "(lead block)* TEXT" } else { "" };
        ways.push(match (free_text, parallel) {
            (true, _) if self.unmarked => {
                let unmarked_call = unmarked_call(&calls, rules);
                rules.push(text_until("prose", "PROSE", self.markers.token(format.open), open));
                format!("{unmarked_call} | prose block {later} | PROSE")
            }
            (true, _) => format!("lead block {later} | TEXT"),
            (false, true) if format.separator.is_none() => {
                format!("{open} block ({} {open} block)*", literal(format.between_blocks))
            }
            (false, _) => format!("{} block", any_of([open].into_iter().chain(self.other_open.map(literal)))),
        });
        any_of(ways)
    }

    /// A reply is an analysis, a remark for the user, and then a call or the final answer. Only the last must be there.
    fn harmony(&self, harmony: Harmony, parts: Parts, model: &Model, rules: &mut Rules) -> String {
        rules.push(text_until("thought", "TEXT", harmony.end.token, expression(harmony.end)));
        let Harmony { start, channel, constrain, message, end } = harmony;
        let [start, channel, constrain, message, end] = [start, channel, constrain, message, end].map(expression);
        let next = format!(r#"{start} "assistant""#);
        let (native, other) =
            if *self.calls == HARMONY { (parts.calls, Vec::new()) } else { (Vec::new(), parts.calls) };
        let call = |(name, arguments): &(&str, String)| {
            // The recipient may stand on either side of the channel.
            let [late, early] = ["commentary ", " "].map(|before| json!(format!("{before}to=functions.{name}")));
            format!(
                r#"({channel} {late} | {early} {channel} "commentary") " "? {constrain}? "json"? {message} {arguments}"#
            )
        };
        let calls = (!native.is_empty()).then(|| any_of(native.iter().map(call)));
        let may_answer = parts.free_text || parts.answer.is_some() || !other.is_empty();
        let answer = may_answer.then(|| self.after_reasoning(Parts { calls: other, ..parts }, model, rules));
        // The prompt has opened the final channel.
        if self.thinking == Thinking::Never {
            return answer.unwrap_or_else(|| format!("{end} {next} {}", calls.unwrap_or_default()));
        }
        let aside = |name: &str| format!(r#"({channel} "{name}" {message} thought {next})?"#);
        let remark = if parts.free_text { aside("commentary") } else { String::new() };
        let answer = answer.map(|answer| format!(r#"{channel} "final" {message} {answer}"#));
        format!("{} {remark} {}", aside("analysis"), any_of(calls.into_iter().chain(answer)))
    }
}

/// The expression for a Hermes call without its tags, and the rule `PROSE` for any text that does not start as one.
///
/// Only the tool's name tells the two apart, so up to there a call may be spaced in any way that prose may.
fn unmarked_call(calls: &[(&str, String)], rules: &mut Rules) -> String {
    const BEFORE_NAME: &str = r#"\s*\{\s*"name"\s*:\s*""#;
    const GAP: &str = r"[ \t\n]{0,16}";
    let escaped = |name: &str| name.replace('.', r"\.").replace('/', r"\/");
    let names = Vec::from_iter(calls.iter().map(|(name, _)| escaped(name))).join("|");
    rules.push(("PROSE".to_owned(), format!(r#"TEXT & ~/{BEFORE_NAME}({names})"(?s:.*)/"#)));
    any_of(calls.iter().map(|(name, arguments)| {
        format!(r#"/{BEFORE_NAME}{}"{GAP},{GAP}"arguments"{GAP}:{GAP}/ {arguments} /{GAP}\}}/"#, escaped(name))
    }))
}

fn any_of(ways: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(ways).join(" | "))
}

fn expression(marker: Marker) -> String {
    Markers::new([marker]).expression(marker.spelling)
}

/// The rule `name` for `text`, up to and including a `marker`, which may be one `token`.
fn text_until(name: &str, text: &str, token: Option<u32>, marker: String) -> (String, String) {
    (format!("{name}{}", if token.is_some() { "" } else { "[lazy]" }), format!("{text} {marker}"))
}
