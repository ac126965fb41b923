//! Text to tokens and back. The `tokenizers` crate is used only in this module.

mod marks;
mod pipeline;
mod spelling;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value;
use tokenizers::AddedToken;

pub(crate) use self::marks::{Marks, unguessable};
use self::pipeline::{Lexicon, Pipeline, tokenize_error};
use self::spelling::Spelling;
use crate::json::{Settings, read_text};
use crate::{Error, Result};

/// The special tokens that `tokenizer_config.json` names, and that templates know by these names.
pub(crate) const NAMED_TOKENS: [&str; 4] = ["bos_token", "eos_token", "unk_token", "pad_token"];

/// The last token of Gemma 3's tokenizer. Its models that read no images have no embedding for it.
pub(crate) const IMAGE_PLACEHOLDER: &str = "<image_soft_token>";

/// A model's tokenizer. Clones share one copy.
#[derive(Clone)]
pub struct Tokenizer(Arc<Inner>);

struct Inner {
    library: tokenizers::Tokenizer,
    opening: Pipeline,
    continuing: Pipeline,
    /// The added tokens that plain text may spell.
    plain: Lexicon,
    tokens: Vec<Token>,
    named: Vec<(&'static str, String)>,
    strips_leading_space: bool,
}

#[derive(Clone, Default)]
struct Token {
    bytes: Box<[u8]>,
    special: bool,
}

impl Tokenizer {
    pub(crate) fn read(path: &Path, config: &Settings) -> Result<Self> {
        let text = read_text(path)?;
        // The library panics if the JSON breaks off inside its `decoder`.
        serde_json::from_str::<IgnoredAny>(&text).map_err(|problem| Error::damaged(path, problem))?;
        Self::parse(&text, path, config)
    }

    /// `text` is whole JSON as in `tokenizer.json`, and comes from `path`.
    pub(crate) fn parse(text: &str, path: &Path, config: &Settings) -> Result<Self> {
        let damaged = |problem| Error::damaged(path, problem);
        let mut library = tokenizers::Tokenizer::from_bytes(text).map_err(damaged)?;
        library.with_padding(None).with_truncation(None).map_err(damaged)?;

        let named: Vec<_> =
            NAMED_TOKENS.iter().filter_map(|&key| Some((key, named_token(config, key)?.to_owned()))).collect();
        let declared = declared_tokens(&library, config, &named)?;
        library.add_tokens(declared).map_err(damaged)?;

        let spelling = Spelling::of(&library, path)?;
        let added = library.get_added_vocabulary().get_added_tokens_decoder();
        let vocabulary = library.get_vocab(true);
        // Ids may leave gaps, but not so many that a table of them is out of proportion to the file.
        let size = vocabulary.values().max().map_or(0, |&last| last as usize + 1);
        if size == 0 || size > 2 * vocabulary.len() {
            return Err(Error::damaged(path, format!("it has {} tokens for {size} ids", vocabulary.len())));
        }
        let mut tokens = vec![Token::default(); size];
        for (text, id) in vocabulary {
            tokens[id as usize] = match added.get(&id) {
                // Gemma 3 adds runs of `▁` to its vocabulary, which stand for spaces as any other piece does.
                Some(token) if token.special || matches!(spelling, Spelling::ByteLevel) => {
                    Token { bytes: token.content.as_bytes().into(), special: token.special }
                }
                _ => Token { bytes: spelling.bytes(&text).into(), special: false },
            };
        }
        let ordinary = added.iter().filter(|(_, token)| !token.special).map(|(&id, token)| (id, token.clone()));
        Ok(Self(Arc::new(Inner {
            opening: Pipeline::opening(&library),
            continuing: Pipeline::continuing(&library).map_err(damaged)?,
            plain: Lexicon::new(&library, ordinary).map_err(damaged)?,
            strips_leading_space: spelling.strips_leading_space(),
            tokens,
            named,
            library,
        })))
    }

    /// Users' text: spellings of special tokens stay text, and nothing is added.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(&self.0.opening, &self.0.plain, text)
    }

    fn encode_with(&self, pipeline: &Pipeline, lexicon: &Lexicon, text: &str) -> Result<Vec<u32>> {
        pipeline.encode(&self.0.library, |id| self.is_special(id), lexicon, text)
    }

    /// A raw completion prompt, which may spell special tokens. `add_special` adds those that the tokenizer puts
    /// around every text, such as BOS.
    pub fn encode_raw(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let encoding = self.0.library.encode_fast(text, add_special).map_err(tokenize_error)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The tokens that the tokenizer puts before every text, such as BOS, without those that it puts after.
    pub fn leading_tokens(&self) -> Result<Vec<u32>> {
        let encoding = self.0.library.encode_fast("a", true).map_err(tokenize_error)?;
        let count = encoding.get_special_tokens_mask().iter().take_while(|&&is_added| is_added == 1).count();
        Ok(encoding.get_ids()[..count].to_vec())
    }

    /// A lower bound on the tokens in `text`, if that is far above `limit`. Time and memory follow the limit, not the
    /// text. With `None` the text is small enough to tokenize, though it may still be a few times the limit.
    pub fn exceeds(&self, text: &str, limit: usize) -> Option<usize> {
        const PIECE_BYTES: usize = 16 << 10;
        /// Far more than the tokens that a cut in the middle of a word or a run adds.
        const CUT_TOKENS: usize = 32;
        /// A text is far above the limit at this many times the limit's tokens, or the bytes that those usually take.
        const FAR: usize = 4;
        const USUAL_TOKEN_BYTES: usize = 4;

        let far_tokens = limit.saturating_mul(FAR);
        if text.len() <= far_tokens.max(PIECE_BYTES) {
            return None;
        }
        let (mut start, mut count) = (0, 0);
        while start < text.len() {
            let end = text.floor_char_boundary(start + PIECE_BYTES);
            // Raw, since a special token's spelling counts as one there and as several in plain text.
            count += self.encode_raw(&text[start..end], false).ok()?.len().saturating_sub(CUT_TOKENS);
            if count > far_tokens || (count > limit && end / USUAL_TOKEN_BYTES > far_tokens) {
                return Some(count);
            }
            start = end;
        }
        None
    }

    /// What the token adds to a text, which may be part of a character. A special token gives its spelling, and an id
    /// that the tokenizer does not know gives nothing.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.tokens.get(id as usize).map_or(&[], |token| &token.bytes)
    }

    /// Whether it was added to the vocabulary, as special tokens and tags such as `</think>` are.
    pub fn is_added(&self, id: u32) -> bool {
        self.0.library.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.0.tokens.get(id as usize).is_some_and(|token| token.special)
    }

    /// One more than the highest id.
    pub fn vocab_size(&self) -> usize {
        self.0.tokens.len()
    }

    /// Looks up a token as the vocabulary spells it.
    pub fn token_id(&self, spelling: &str) -> Option<u32> {
        self.0.library.token_to_id(spelling)
    }

    /// Looks up a token that was added to the vocabulary, and so is a marker rather than a piece of ordinary text.
    pub fn added_token_id(&self, spelling: &str) -> Option<u32> {
        self.0.library.get_added_vocabulary().get_vocab().get(spelling).copied()
    }

    /// The text of `ids`, with U+FFFD for bytes that are not UTF-8.
    pub fn decode(&self, ids: &[u32], keep_special: bool) -> String {
        let kept = ids.iter().filter(|&&id| keep_special || !self.is_special(id));
        let bytes: Vec<u8> = kept.flat_map(|&id| self.token_bytes(id)).copied().collect();
        let stripped = bytes.strip_prefix(b" ").filter(|_| self.strips_leading_space());
        String::from_utf8_lossy(stripped.unwrap_or(&bytes)).into_owned()
    }

    /// What the ordinary tokens among `ids` spell, with a line end in place of each added token.
    pub fn plain_text(&self, ids: &[u32]) -> String {
        let added = self.0.library.get_added_vocabulary().get_added_tokens_decoder();
        let bytes = ids.iter().flat_map(|id| if added.contains_key(id) { b"\n" } else { self.token_bytes(*id) });
        String::from_utf8_lossy(&Vec::from_iter(bytes.copied())).into_owned()
    }

    /// Whether decoding drops a text's first space, as SentencePiece does because it adds one when encoding.
    pub fn strips_leading_space(&self) -> bool {
        self.0.strips_leading_space
    }

    /// Refuses a tokenizer that has tokens beyond the `rows` of its `model`'s embedding.
    pub(crate) fn check_fits(&self, model: &str, rows: usize) -> Result<()> {
        let only_the_placeholder_is_beyond = self.vocab_size() == rows + 1
            && self.token_id(IMAGE_PLACEHOLDER) == Some(rows as u32)
            && self.is_special(rows as u32);
        if self.vocab_size() <= rows || only_the_placeholder_is_beyond {
            return Ok(());
        }
        let problem = format!("tokenizer.json has {} tokens, but vocab_size is {rows}", self.vocab_size());
        Err(Error::Mismatched { model: model.to_owned(), problem })
    }

    /// The variables that templates expect, such as `bos_token`, and their spellings.
    pub fn named_tokens(&self) -> &[(&'static str, String)] {
        &self.0.named
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}

/// The spelling under a key such as `eos_token`, which is a string or an object that holds one.
pub(crate) fn named_token<'a>(config: &'a Settings, key: &str) -> Option<&'a str> {
    config.value(key).and_then(|token| token.get("content").unwrap_or(token).as_str())
}

/// The tokens that `tokenizer_config.json` adds or makes special, where `tokenizer.json` does not.
fn declared_tokens(
    library: &tokenizers::Tokenizer,
    config: &Settings,
    named: &[(&str, String)],
) -> Result<Vec<AddedToken>> {
    let added = library.get_added_vocabulary();
    let mut tokens = Vec::new();
    for (id, token) in config.get::<BTreeMap<u32, Value>>("added_tokens_decoder")?.unwrap_or_default() {
        let token: AddedToken = serde_json::from_value(token)
            .map_err(|problem| config.damaged(format!("added_tokens_decoder.{id}: {problem}")))?;
        if !added.get_vocab().contains_key(&token.content) {
            tokens.push(token);
        }
    }
    let unmarked =
        named.iter().filter(|(_, text)| library.token_to_id(text).is_some() && !added.is_special_token(text));
    tokens.extend(unmarked.map(|(_, text)| AddedToken::from(text, true)));
    Ok(tokens)
}
