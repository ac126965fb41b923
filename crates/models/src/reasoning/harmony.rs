//! Parses a reply in the harmony format. The `analysis` channel is reasoning, and every other channel is the answer.

use std::mem::take;

use super::format::{Harmony, Thinking};
use super::separated::Separated;

/// Starts the word of a header that names the message's recipient.
const RECIPIENT: &str = "to=";
/// The namespace in which gpt-oss was trained to find a developer's tools.
const FUNCTIONS: &str = "functions.";
const COMMENTARY: &str = "commentary";

#[derive(Clone)]
pub(super) struct HarmonyParser {
    markers: Harmony,
    state: State,
    /// The words of the header so far.
    header: String,
    has_reasoning: bool,
    has_answer: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Where a header should start, and no marker has shown yet that one does.
    BetweenMessages,
    Header,
    Reasoning,
    Answering,
}

impl HarmonyParser {
    pub fn new(markers: Harmony, thinking: Thinking) -> Self {
        let state = match thinking {
            Thinking::Never => State::Answering,
            Thinking::Possible => State::BetweenMessages,
            Thinking::Begun | Thinking::Continued => State::Reasoning,
        };
        Self { markers, state, header: String::new(), has_reasoning: false, has_answer: false }
    }

    pub fn push(&mut self, token: u32, text: &str) -> Separated {
        let Some(marker) = self.markers.all().into_iter().find(|marker| marker.is(token)) else {
            return self.push_text(text);
        };
        // The text spells the marker if the request keeps special tokens.
        let before = self.push_text(text.strip_suffix(marker.spelling).unwrap_or(text));
        let is_in_header = matches!(self.state, State::BetweenMessages | State::Header);
        if marker == self.markers.end {
            self.header.clear();
            self.state = State::BetweenMessages;
        } else if marker == self.markers.message && is_in_header {
            return self.start_message();
        } else if is_in_header || marker == self.markers.start || marker == self.markers.channel {
            self.header.push(' ');
            self.state = State::Header;
        }
        before
    }

    pub fn is_reasoning(&self) -> bool {
        self.state == State::Reasoning
    }

    /// A header that was cut short is neither reasoning nor answer.
    pub fn finish(&mut self) -> Separated {
        let held = take(&mut self.header);
        let is_text = self.state == State::BetweenMessages && !held.trim_start().starts_with(RECIPIENT);
        Separated { answer: if is_text { held.trim().to_owned() } else { String::new() }, ..Separated::default() }
    }

    fn push_text(&mut self, text: &str) -> Separated {
        let mut separated = Separated::default();
        match self.state {
            State::Header => self.header.push_str(text),
            State::Reasoning => separated.reasoning.push_str(text),
            State::Answering => separated.answer.push_str(text),
            State::BetweenMessages => {
                self.header.push_str(text);
                // Only a recipient may precede the channel. Anything else is an answer that lacks its header.
                let start = self.header.trim_start();
                if !start.starts_with(RECIPIENT) && !RECIPIENT.starts_with(start) {
                    (self.state, separated.answer) = (State::Answering, take(&mut self.header));
                }
            }
        }
        self.has_reasoning |= !separated.reasoning.is_empty();
        self.has_answer |= !separated.answer.is_empty();
        separated
    }

    /// A blank line parts a message from an earlier one of its kind.
    fn start_message(&mut self) -> Separated {
        let header = take(&mut self.header);
        let names = |channel: &str| header.split_whitespace().any(|word| word == channel);
        let recipient = header.split_whitespace().find_map(|word| word.strip_prefix(RECIPIENT));
        // The built-in tools, such as `python`, are addressed in the analysis channel, and are never offered.
        let tool = recipient.and_then(|name| name.strip_prefix(FUNCTIONS).or(names(COMMENTARY).then_some(name)));
        let is_reasoning = tool.is_none() && names("analysis");
        self.state = if is_reasoning { State::Reasoning } else { State::Answering };
        let follows_another = if is_reasoning { self.has_reasoning } else { self.has_answer && tool.is_none() };
        let is_recipient_late = header.split_once(RECIPIENT).is_some_and(|(before, _)| before.contains(COMMENTARY));
        Separated {
            recipient: tool.map(str::to_owned),
            is_recipient_late,
            ..self.push_text(if follows_another { "\n\n" } else { "" })
        }
    }
}
