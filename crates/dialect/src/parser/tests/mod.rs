//! Replies are text in which `«marker»` stands for the marker's own token.

mod examples;
mod properties;

use std::sync::Arc;

use rekindle_models::{Harmony, Marker, ReasoningFormat, ReasoningParser, Tags, Thinking};
use serde_json::{Value, json};

use super::{Callable, End, Piece, ReplyParser};
use crate::Markers;
use crate::format::{ALL, CallFormat, HARMONY};

const HARMONY_MARKERS: [&str; 5] = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"];
const PLAIN_TOKEN: u32 = u32::MAX;

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    content: String,
    calls: Vec<(String, String)>,
    called_tools: bool,
}

#[derive(Debug, Clone)]
struct Setting {
    format: &'static CallFormat,
    /// Otherwise markers are found in the text.
    has_tokens: bool,
    thinking: Thinking,
    parallel: bool,
    enforced: bool,
    unmarked: bool,
    schema: Value,
    end: End,
}

fn token(spelling: &str) -> u32 {
    let mut all = ALL.iter().flat_map(|format| format.markers).chain(&HARMONY_MARKERS);
    all.position(|&marker| marker == spelling).unwrap() as u32
}

impl Setting {
    fn of(format: &'static CallFormat) -> Self {
        let (thinking, end) = (Thinking::Possible, End::OfTurn);
        Self {
            format,
            has_tokens: true,
            thinking,
            parallel: true,
            enforced: false,
            unmarked: false,
            schema: json!({}),
            end,
        }
    }

    fn parser(&self) -> ReplyParser {
        let special = |spelling| Marker { spelling, token: Some(token(spelling)), is_special: true };
        let reasoning = if *self.format == HARMONY {
            let [start, channel, constrain, message, end] = HARMONY_MARKERS.map(special);
            ReasoningFormat::Harmony(Harmony { start, channel, constrain, message, end })
        } else {
            let [open, close] =
                ["<think>", "</think>"].map(|spelling| Marker { spelling, token: None, is_special: false });
            ReasoningFormat::Tags(Tags { open, label: "", close, around_answer: None })
        };
        let callable = Callable {
            format: self.format,
            markers: Markers::new(self.format.markers.iter().copied().filter(|_| self.has_tokens).map(special)),
            tools: ["add", "add_all"].map(|name| (name.to_owned(), Arc::new(self.schema.clone()))).into(),
            parallel: self.parallel,
            enforced: self.enforced,
            has_strict_tool: false,
            unmarked: self.unmarked,
            other_open: self.format.other_open,
        };
        ReplyParser::new(ReasoningParser::new(reasoning, self.thinking), Some(callable))
    }

    /// The pieces of `reply`, whose text ends a token after each character for which `cut` says so.
    fn pieces(&self, reply: &str, mut cut: impl FnMut() -> bool) -> (Vec<Piece>, bool) {
        let (mut parser, mut pieces) = (self.parser(), Vec::new());
        let has_tokens = self.has_tokens || *self.format == HARMONY;
        let reply = if has_tokens { reply.to_owned() } else { reply.replace(['«', '»'], "") };
        for (index, part) in reply.split(['«', '»']).enumerate() {
            if index % 2 == 1 {
                pieces.extend(parser.push(token(part), ""));
            } else {
                part.split_inclusive(|_| cut()).for_each(|text| pieces.extend(parser.push(PLAIN_TOKEN, text)));
            }
        }
        pieces.extend(parser.finish(self.end));
        (pieces, parser.called_tools())
    }

    fn parse(&self, reply: &str, cut: impl FnMut() -> bool) -> Parsed {
        let (pieces, called_tools) = self.pieces(reply, cut);
        let mut parsed = Parsed { called_tools, ..Parsed::default() };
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
}
