//! From text to the terms that it is searched by.

use std::collections::{BTreeSet, HashSet};
use std::sync::LazyLock;

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// A longer run of letters is a hash or encoded data, whose start identifies it.
const MAX_WORD_BYTES: usize = 64;
/// Cutting words to this length stands in for a stemmer in Cyrillic, Greek and other inflected scripts.
const STEM_CHARACTERS: usize = 5;

/// English words that say nothing of a topic, with those by which people greet or ask for an answer.
const STOP_WORDS: &str = "a about again also am an and any anything are as at be been being but by can could d describe \
    did do does else explain for from had has have he her him his how i if in into is it its just know ll m many may me \
    mention mentioned might much must my no not of on or our please re s said say says she should so some something t \
    tell than that the their them then there these they this those to us ve was we were what when where whether which who \
    whom whose why will with would you your hello hi ok okay thank thanks yes";

/// Runs of letters and digits. In scripts that are written without spaces, each character is a word.
pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    let is_in_word =
        |character: char| character.is_alphanumeric() || (!character.is_ascii() && is_combining_mark(character));
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = &rest[rest.find(char::is_alphanumeric)?..];
        let first = rest.chars().next()?;
        let end = match is_unspaced(first) {
            true => first.len_utf8(),
            false => rest.find(|next| !is_in_word(next) || is_unspaced(next)).unwrap_or(rest.len()),
        };
        let word;
        (word, rest) = rest.split_at(end);
        Some(&word[..word.floor_char_boundary(MAX_WORD_BYTES)])
    })
}

/// Thai, Lao, kana and Han.
fn is_unspaced(character: char) -> bool {
    matches!(character, '\u{E00}'..='\u{EFF}' | '\u{3040}'..='\u{30FF}' | '\u{3400}'..='\u{9FFF}')
}

/// `word` without its case, accents, ligatures and ending. A stop word has none.
pub(super) fn term(word: &str) -> Option<String> {
    let is_accent = |character: &char| ('\u{300}'..='\u{36F}').contains(character);
    let folded = word.nfkd().filter(|character| !is_accent(character)).nfc().collect::<String>().to_lowercase();
    if !folded.is_ascii() {
        return Some(folded.chars().take(STEM_CHARACTERS).collect());
    }
    // In capitals, IT, US and WHO are names.
    let is_acronym = word.len() > 1 && word.bytes().all(|byte| byte.is_ascii_uppercase());
    static STOP_SET: LazyLock<HashSet<&str>> = LazyLock::new(|| STOP_WORDS.split_whitespace().collect());
    (is_acronym || !STOP_SET.contains(&*folded)).then(|| Stemmer::create(Algorithm::English).stem(&folded).into_owned())
}

/// Each once, in a fixed order, so that sums over them have the same bits.
pub(super) fn distinct_terms(text: &str) -> BTreeSet<String> {
    // A question in capitals has no acronyms.
    let lowered = (!text.contains(char::is_lowercase) && text.trim().contains(' ')).then(|| text.to_lowercase());
    words(lowered.as_deref().unwrap_or(text)).filter_map(term).collect()
}
