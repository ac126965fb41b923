//! Checks on Lark that a client wrote, for what `llguidance`'s own limits would notice too late.

use std::collections::HashMap;

use super::budget::{too_large, unusable};
use crate::Result;

/// How deep a terminal may be nested, counting those that it refers to. The lexer's work grows with the square of the
/// depth, between two checks of its limits. Conditions are bounded too, since they are evaluated by recursion.
pub const MAX_DEPTH: usize = 256;
/// The most names, strings and operators in the rules of a grammar. They may all be in one row of the parser, whose work
/// grows with the square of the row before a limit is checked.
pub const MAX_RULE_SYMBOLS: usize = 30_000;

/// What the definition of a terminal adds to the depth, and the names that it refers to.
#[derive(Default)]
struct Definition<'a> {
    depth: usize,
    references: Vec<&'a str>,
}

pub fn check(source: &str) -> Result<()> {
    let too_deep = || unusable(format!("it is nested more than {MAX_DEPTH} levels deep"));
    let is_terminal = |word: &str| word.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase());
    let words = words(source);
    let mut terminals: HashMap<&str, Definition> = HashMap::new();
    let (mut defining, mut open, mut rule_symbols) = (None, 0usize, 0);
    for (index, &word) in words.iter().enumerate() {
        match word {
            "(" | "[" => open += 1,
            ")" | "]" => open = open.saturating_sub(1),
            // A definition ends where the next begins, or a directive such as `%ignore`.
            "%" => defining = None,
            ":" if open == 0 => defining = Some(words[index.saturating_sub(1)]).filter(|name| is_terminal(name)),
            _ => {}
        }
        if open > MAX_DEPTH {
            return Err(too_deep());
        }
        rule_symbols += usize::from(defining.is_none());
        if rule_symbols > MAX_RULE_SYMBOLS {
            return Err(too_large());
        }
        let is_defined_next = words.get(index + 1) == Some(&":");
        if let Some(name) = defining.filter(|_| !is_defined_next) {
            let definition = terminals.entry(name).or_default();
            definition.depth = definition.depth.max(1 + open);
            definition.references.extend(is_terminal(word).then_some(word));
        }
    }

    // Each round settles the terminals of one more level.
    let mut depths: HashMap<&str, usize> = HashMap::new();
    loop {
        let mut changed = false;
        for (&name, definition) in &terminals {
            let inner = definition.references.iter().filter_map(|name| depths.get(name)).max();
            let depth = definition.depth + inner.unwrap_or(&0);
            if depth > MAX_DEPTH {
                return Err(too_deep());
            }
            changed |= depths.insert(name, depth) != Some(depth);
        }
        if !changed {
            return Ok(());
        }
    }
}

/// The names and the punctuation of `source`, without its strings, regexes, special tokens and comments.
fn words(source: &str) -> Vec<&str> {
    let (mut words, mut rest) = (Vec::new(), source.trim_start());
    while let Some(first) = rest.chars().next() {
        let is_name = |character: char| character.is_ascii_alphanumeric() || "_-".contains(character);
        let length = match first {
            _ if first == '#' || rest.starts_with("//") => rest.find('\n').unwrap_or(rest.len()),
            '"' | '/' => quoted_length(rest, first),
            '<' => rest.find('>').unwrap_or(rest.len()),
            _ => {
                let length = rest.find(|character| !is_name(character)).unwrap_or(rest.len()).max(first.len_utf8());
                words.push(&rest[..length]);
                length
            }
        };
        rest = rest[length..].trim_start();
    }
    words
}

/// The length of the string or regex that `text` starts with.
fn quoted_length(text: &str, quote: char) -> usize {
    let mut escaped = false;
    for (index, character) in text.char_indices().skip(1) {
        if character == quote && !escaped {
            return index + 1;
        }
        escaped = !escaped && character == '\\';
    }
    text.len()
}
