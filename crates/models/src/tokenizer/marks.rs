//! Telling a chat template's control tokens from the same spellings in users' text.
//!
//! Escaping users' text is not enough, because templates join, trim and cut it. So it is the template that changes:
//! each control token in its source gets a random number in front, and only spellings with that mark become tokens.
//! The mark is never shown or stored, so no text can contain it.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::AddedToken;

use super::Tokenizer;
use super::pipeline::Lexicon;
use crate::{Error, Result};

/// The roles whose token a template may build as `'<|' + role + '|>'`.
const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];
/// A tag with one of these marks a call, a result or reasoning to the model, even if its template never writes it.
const TAG_WORDS: [&str; 2] = ["tool", "think"];

pub(crate) struct Marks {
    mark: String,
    /// Stands before a `<|` that the template completes itself.
    role_mark: String,
    /// Special tokens and tags.
    controls: AhoCorasick,
    /// The added tokens that are not special, but mark up a conversation, such as `<think>`.
    tags: AhoCorasick,
    role_tokens: Vec<String>,
    lexicon: Lexicon,
}

/// 128 random bits as digits, which pass unchanged through quoting, trimming and changes of case.
pub(crate) fn unguessable() -> String {
    let keys = RandomState::new();
    format!("{:020}{:020}", keys.hash_one(0), keys.hash_one(1))
}

impl Marks {
    pub fn new(tokenizer: &Tokenizer, sources: &[&str]) -> Result<Self> {
        let library = &tokenizer.0.library;
        let added = library.get_added_vocabulary().get_added_tokens_decoder();
        let is_role = |text: &str| ROLES.iter().any(|role| text == format!("<|{role}|>"));
        // Other added tokens, such as runs of spaces, are ordinary words that a template may spell by chance.
        let is_tag = |text: &str| {
            let is_known = TAG_WORDS.iter().any(|word| text.to_ascii_lowercase().contains(word));
            text.starts_with(['<', '['])
                && text.ends_with(['>', ']'])
                && (is_known || sources.iter().any(|s| s.contains(text)))
        };
        let controls: HashMap<_, _> =
            added.iter().filter(|(_, t)| t.special || is_tag(&t.content) || is_role(&t.content)).collect();
        let spellings = || controls.values().map(|token| token.content.as_str());

        let mark = unguessable();
        let tokens = added.iter().map(|(id, token)| {
            let marked = || AddedToken::from(format!("{mark}{}", token.content), true);
            let control = controls.contains_key(id).then(|| marked().lstrip(token.lstrip).rstrip(token.rstrip));
            (*id, control.unwrap_or_else(|| token.clone()))
        });
        Ok(Self {
            lexicon: Lexicon::new(library, tokens).map_err(|error| Error::Template(error.to_string()))?,
            controls: finder(spellings())?,
            tags: finder(controls.values().filter(|t| !t.special && !is_role(&t.content)).map(|t| &*t.content))?,
            role_tokens: spellings().filter(|text| is_role(text)).map(str::to_owned).collect(),
            role_mark: unguessable(),
            mark,
        })
    }

    /// Marks every control token in a template's source, or in a variable such as `bos_token`.
    pub fn mark_source(&self, source: &str) -> String {
        let mut marked = self.mark_all(&self.controls, source, &HashSet::new());
        if !self.role_tokens.is_empty() {
            for opening in ["<|'", "<|\"", "<|{{"] {
                marked = marked.replace(opening, &format!("{}{opening}", self.role_mark));
            }
        }
        marked
    }

    /// Marks the tags in something that the model wrote, which were tokens when it wrote them unless it `quoted` them.
    pub fn mark_tags(&self, text: &str, quoted: &HashSet<&str>) -> String {
        self.mark_all(&self.tags, text, quoted)
    }

    /// The tags that `text` spells without a mark.
    pub fn unmarked_tags<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> {
        self.unmarked(&self.tags, text)
    }

    /// Settles the marks of a rendered template: each that remains stands before a control token.
    pub fn settle(&self, mut rendered: String) -> String {
        for token in &self.role_tokens {
            rendered = rendered.replace(&format!("{}{token}", self.role_mark), &format!("{}{token}", self.mark));
        }
        let rendered = rendered.replace(&self.role_mark, "");
        let mut pieces = rendered.split(&self.mark);
        let mut settled = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            // A template that cuts a spelling apart leaves its mark behind.
            if self.controls.find(piece).is_some_and(|found| found.start() == 0) {
                settled.push_str(&self.mark);
            }
            settled.push_str(piece);
        }
        settled
    }

    /// The first control token that `text` spells without a mark.
    pub fn unmarked_control<'a>(&self, text: &'a str) -> Option<&'a str> {
        self.unmarked(&self.controls, text).next()
    }

    pub fn remove(&self, text: &str) -> String {
        text.replace(&self.mark, "").replace(&self.role_mark, "")
    }

    pub fn encode(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        tokenizer.encode_with(&tokenizer.0.opening, &self.lexicon, text)
    }

    /// Encodes text that follows other text directly, so that no space is added before it.
    pub fn encode_continuation(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        let (words, rest) = text.split_at(text.find(&self.mark).unwrap_or(text.len()));
        let mut ids = tokenizer.encode_with(&tokenizer.0.continuing, &self.lexicon, words)?;
        ids.extend(self.encode(tokenizer, rest)?);
        Ok(ids)
    }

    fn unmarked<'a>(&self, spellings: &AhoCorasick, text: &'a str) -> impl Iterator<Item = &'a str> {
        let found = spellings.find_iter(text).filter(|found| !text[..found.start()].ends_with(&self.mark));
        found.map(|found| &text[found.range()])
    }

    fn mark_all(&self, spellings: &AhoCorasick, text: &str, except: &HashSet<&str>) -> String {
        let mut marked = String::with_capacity(text.len());
        spellings.replace_all_with(text, &mut marked, |_, spelling, marked| {
            marked.extend([if except.contains(spelling) { "" } else { &self.mark }, spelling]);
            true
        });
        marked
    }
}

fn finder<'a>(spellings: impl Iterator<Item = &'a str>) -> Result<AhoCorasick> {
    let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
    finder.map_err(|error| Error::Template(error.to_string()))
}
