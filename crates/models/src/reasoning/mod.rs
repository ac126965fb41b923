//! How a model sets its reasoning apart from its answer, and the parser that takes a reply apart along those lines.

mod format;
mod harmony;
mod separated;
mod tags;
#[cfg(test)]
mod tests;

pub use format::{Harmony, Marker, ReasoningFormat, Tags, Thinking};
use harmony::HarmonyParser;
pub use separated::Separated;
use tags::TagParser;
pub use tags::settled_before;

/// Separates a reply, as it arrives, into reasoning and answer.
///
/// Text is held back only while its meaning is open. A marker that is a special token is known by its id, so a reply
/// may quote the marker's spelling.
#[derive(Clone)]
pub struct ReasoningParser(Parser);

#[derive(Clone)]
enum Parser {
    AnswerOnly,
    Tags(TagParser),
    Harmony(HarmonyParser),
}

impl ReasoningParser {
    /// For a reply that starts in the state `thinking`.
    pub fn new(format: ReasoningFormat, thinking: Thinking) -> Self {
        Self(match format {
            ReasoningFormat::None => Parser::AnswerOnly,
            ReasoningFormat::Tags(tags) => Parser::Tags(TagParser::new(tags, thinking)),
            ReasoningFormat::Harmony(markers) => Parser::Harmony(HarmonyParser::new(markers, thinking)),
        })
    }

    /// Takes the next token and the text that came with it, and returns what is now certain.
    pub fn push(&mut self, token: u32, text: &str) -> Separated {
        match &mut self.0 {
            Parser::AnswerOnly => Separated { answer: text.to_owned(), ..Separated::default() },
            Parser::Tags(parser) => parser.push(token, text),
            Parser::Harmony(parser) => parser.push(token, text),
        }
    }

    /// Whether the reply so far ends inside its reasoning.
    pub fn is_reasoning(&self) -> bool {
        match &self.0 {
            Parser::Tags(parser) => parser.is_reasoning(),
            Parser::Harmony(parser) => parser.is_reasoning(),
            Parser::AnswerOnly => false,
        }
    }

    /// Returns what was still held when the reply ended.
    pub fn finish(&mut self) -> Separated {
        match &mut self.0 {
            Parser::Tags(parser) => parser.finish(),
            Parser::Harmony(parser) => parser.finish(),
            Parser::AnswerOnly => Separated::default(),
        }
    }
}
