//! The markers that each family writes around its reasoning.

use crate::Tokenizer;

/// Each style's opening tag, the label that follows that tag, and its closing tag.
const TAG_STYLES: [(&str, &str, &str); 3] = [
    // Qwen3, SmolLM3 and DeepSeek
    ("<think>", "", "</think>"),
    // Mistral
    ("[THINK]", "", "[/THINK]"),
    // Gemma 4
    ("<|channel>", "thought", "<channel|>"),
];

/// Granite 3.3's.
const RESPONSE_TAGS: [&str; 2] = ["<response>", "</response>"];
/// What follows `<|start|>assistant` in the message that holds the answer.
const FINAL_CHANNEL: &str = "<|channel|>final<|message|>";
/// What follows it to skip the reasoning, but leave the model free to address a tool.
const EMPTY_ANALYSIS: &str = "<|channel|>analysis<|message|><|end|><|start|>assistant";
/// More than a closing tag and the blank space after it take, even at a token for each byte.
const PROMPT_END_TOKENS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReasoningFormat {
    /// The whole reply is the answer.
    None,
    /// A block between two tags precedes the answer.
    Tags(Tags),
    /// gpt-oss's: a reply is several messages, each with a header that names its channel.
    Harmony(Harmony),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tags {
    pub open: Marker,
    /// A word that starts the block, and is not part of the reasoning.
    pub label: &'static str,
    pub close: Marker,
    /// The tags that may stand around the answer after a block.
    pub around_answer: Option<[&'static str; 2]>,
}

/// A message is `start`, a role, `channel`, the channel's name, `message`, the text, and `end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Harmony {
    pub start: Marker,
    pub channel: Marker,
    /// Precedes a content type, such as `json`, in a header.
    pub constrain: Marker,
    pub message: Marker,
    pub end: Marker,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Marker {
    pub spelling: &'static str,
    /// Its id if only that token is the marker, as a special token is. Any other marker is found in the reply's text.
    pub token: Option<u32>,
    pub is_special: bool,
}

/// Whether a reply starts with reasoning.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Thinking {
    Never,
    Possible,
    /// The prompt has opened the block.
    Begun,
    /// The prompt ends in the middle of the block's text.
    Continued,
}

impl Marker {
    pub fn new(spelling: &'static str, tokenizer: &Tokenizer) -> Self {
        let token = tokenizer.token_id(spelling).filter(|&id| tokenizer.is_special(id));
        Self { spelling, token, is_special: token.is_some() }
    }

    /// The marker in the reply to a prompt whose ordinary tokens spell `plain_text`. If that has the marker's spelling,
    /// the model may quote it, and so only the marker's own token counts, if it has one.
    pub fn in_reply_to(self, plain_text: &str, tokenizer: &Tokenizer) -> Self {
        let own_token = || tokenizer.added_token_id(self.spelling).filter(|_| plain_text.contains(self.spelling));
        Self { token: self.token.or_else(own_token), ..self }
    }

    pub(super) fn is(self, token: u32) -> bool {
        self.token == Some(token)
    }
}

impl Harmony {
    pub(super) fn all(self) -> [Marker; 5] {
        [self.start, self.channel, self.constrain, self.message, self.end]
    }
}

impl ReasoningFormat {
    /// The format whose markers a chat template's `source` spells, or else the one whose tags are in the vocabulary.
    pub(crate) fn detect(source: &str, tokenizer: &Tokenizer) -> Self {
        let marker = |spelling| Marker::new(spelling, tokenizer);
        let [start, channel, constrain, message, end] =
            ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"].map(marker);
        let is_used = |marker: &Marker| marker.token.is_some() && source.contains(marker.spelling);
        if [start, channel, message, end].iter().all(is_used) {
            return Self::Harmony(Harmony { start, channel, constrain, message, end });
        }
        let in_template = TAG_STYLES.iter().find(|(open, _, close)| source.contains(open) || source.contains(close));
        let in_vocabulary = || TAG_STYLES.iter().find(|(.., close)| tokenizer.token_id(close).is_some());
        let around_answer = Some(RESPONSE_TAGS).filter(|tags| tags.iter().all(|tag| source.contains(tag)));
        match in_template.or_else(in_vocabulary) {
            Some(&(open, label, close)) => {
                Self::Tags(Tags { open: marker(open), label, close: marker(close), around_answer })
            }
            None => Self::None,
        }
    }

    /// See [`Marker::in_reply_to`].
    pub fn in_reply_to(self, plain_text: &str, tokenizer: &Tokenizer) -> Self {
        let Self::Tags(tags) = self else { return self };
        let [open, close] = [tags.open, tags.close].map(|tag| tag.in_reply_to(plain_text, tokenizer));
        Self::Tags(Tags { open, close, ..tags })
    }

    /// The tokens that are its markers.
    pub fn tokens(self) -> Vec<u32> {
        match self {
            Self::None => Vec::new(),
            Self::Tags(Tags { open, close, .. }) => open.token.into_iter().chain(close.token).collect(),
            Self::Harmony(markers) => markers.all().iter().filter_map(|marker| marker.token).collect(),
        }
    }

    /// How the reply to a chat template's `prompt` starts.
    pub fn thinking_after(self, tokenizer: &Tokenizer, prompt: &[u32]) -> Thinking {
        self.thinking_after_text(&tokenizer.decode(&prompt[prompt.len().saturating_sub(PROMPT_END_TOKENS)..], true))
    }

    /// Whether the template has put `prefill`, with which its `prompt` ends, into a block of reasoning that it opened.
    pub fn is_reasoning_in(self, tokenizer: &Tokenizer, prompt: &[u32], prefill: &str) -> bool {
        let end = tokenizer.decode(&prompt[prompt.len().saturating_sub(prefill.len() + PROMPT_END_TOKENS)..], true);
        let before = end.trim_end().strip_suffix(prefill.trim());
        before.is_some_and(|before| self.thinking_after_text(before) == Thinking::Begun)
    }

    pub(crate) fn thinking_after_text(self, prompt: &str) -> Thinking {
        let prompt = prompt.trim_end();
        match self {
            Self::None => Thinking::Never,
            Self::Tags(tags) if prompt.ends_with(tags.close.spelling) => Thinking::Never,
            Self::Tags(Tags { open, label, .. }) => match prompt.strip_suffix(label) {
                Some(rest) if rest.ends_with(open.spelling) => Thinking::Begun,
                _ => Thinking::Possible,
            },
            Self::Harmony(_) if prompt.ends_with(FINAL_CHANNEL) => Thinking::Never,
            Self::Harmony(_) => Thinking::Possible,
        }
    }

    /// What takes the place of the answer's start in a prompt with tools, if a call cannot start there.
    pub(crate) fn call_prefix(self) -> Option<(&'static str, &'static str)> {
        matches!(self, Self::Harmony(_)).then_some((FINAL_CHANNEL, EMPTY_ANALYSIS))
    }

    /// What has to follow a `prompt` that was rendered with `enable_thinking` off, for the reply to start with its
    /// answer. That is nothing if the template obeys the switch, or if the model does not reason.
    pub(crate) fn answer_prefix(self, prompt: &str) -> String {
        match (self, self.thinking_after_text(prompt)) {
            (Self::Harmony(_), Thinking::Possible) => FINAL_CHANNEL.to_owned(),
            (Self::Tags(tags), Thinking::Begun) => format!("\n{}\n\n", tags.close.spelling),
            // The template's own system prompt tells the model to write a block, as that of Ministral Reasoning does.
            (Self::Tags(Tags { open, label, close, .. }), Thinking::Possible) if prompt.contains(open.spelling) => {
                [open.spelling, label, close.spelling].concat()
            }
            _ => String::new(),
        }
    }
}
