//! Writes a regular expression as a Lark terminal, for plain text or for the inside of a JSON string.
//!
//! If a grammar allows `\u00` but not the `fc` that the model means to write next, the model picks other digits, and
//! the value is silently wrong. So wherever an escape may begin, every character that may stand there has its escapes.

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::{Node, Regex};
use crate::Result;
use crate::grammar::budget::too_large;
use crate::grammar::lark::{Lark, literal, repeat};

const SHORT_ESCAPES: [(char, &str); 8] =
    [('"', "\""), ('\\', r"\\"), ('/', r"\/"), ('\x08', "b"), ('\x0C', "f"), ('\n', "n"), ('\r', "r"), ('\t', "t")];
/// Matches no text.
const NOTHING: &str = r"/[^\s\S]/";

/// How a character may be written.
#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    /// As itself.
    Raw,
    /// As inside a string with JSON's escapes.
    Quoted(Quote, Escapes),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Quote {
    Double,
    /// Python's. It has the escape `\'`, and takes tabs and line ends unescaped, as LFM2.5's template prints them.
    Single,
}

impl Quote {
    /// The quotation mark as a Lark string.
    pub fn mark(self) -> String {
        literal(if self == Self::Double { "\"" } else { "'" })
    }
}

/// Which characters have escapes.
#[derive(Clone, Copy, PartialEq)]
pub enum Escapes {
    /// All, but where only [plain](is_plain) characters may stand, no escape may begin.
    Value,
    /// A plain character is never escaped, which keeps "any key but these" small.
    Key,
    /// All, everywhere, so that no escape gets around a text that is excluded.
    Excluded,
}

impl Lark {
    /// Defines a terminal for `regex`, and returns its name.
    pub fn regex(&mut self, regex: &Regex, spelling: Spelling) -> Result<String> {
        self.budget.spend(regex.size)?;
        if regex.is_too_deep() { Err(too_large()) } else { self.spell(regex, spelling) }
    }

    /// The same, between any of the `quotes`.
    pub fn quoted(&mut self, regex: &Regex, quotes: &[Quote], escapes: Escapes) -> Result<String> {
        let mut strings = Vec::new();
        for &quote in quotes {
            let (mark, inside) = (quote.mark(), self.regex(regex, Spelling::Quoted(quote, escapes))?);
            strings.push(format!("{mark} {inside} {mark}"));
        }
        self.terminal(strings.join(" | "))
    }

    /// A Lark expression for `text`, to be used inside a terminal.
    pub fn text(&mut self, text: &str, spelling: Spelling) -> Result<String> {
        match spelling {
            Spelling::Quoted(quote, escapes) if !text.is_empty() => self.spell_json_literal(text, quote, escapes),
            _ => Ok(literal(text)),
        }
    }

    /// A Lark expression for `text`, with a terminal for each character.
    pub fn characters(&mut self, text: &str, spelling: Spelling) -> Result<String> {
        let characters = text.chars().map(|character| self.text(&character.to_string(), spelling));
        Ok(if text.is_empty() { literal("") } else { characters.collect::<Result<Vec<_>>>()?.join(" ") })
    }

    fn spell(&mut self, regex: &Regex, spelling: Spelling) -> Result<String> {
        let mut all = |parts: &[Regex]| parts.iter().map(|part| self.spell(part, spelling)).collect::<Result<Vec<_>>>();
        let body = match &*regex.node {
            Node::Or(alternatives) if alternatives.is_empty() => NOTHING.to_owned(),
            Node::Or(alternatives) => all(alternatives)?.join(" | "),
            Node::AnyBytes => format!("~{NOTHING}"),
            Node::Concat(parts) => all(parts)?.join(" "),
            Node::Literal(text) => self.text(text, spelling)?,
            Node::Class(ranges) => match spelling {
                Spelling::Quoted(quote, escapes) => json_class(ranges, quote, escapes),
                Spelling::Raw => format!("/{}/", class_source(ranges.iter().copied())),
            },
            Node::And(left, right) => format!("{} & {}", self.spell(left, spelling)?, self.spell(right, spelling)?),
            Node::Except(left, right) => {
                let excluded = match spelling {
                    Spelling::Quoted(quote, Escapes::Value) => Spelling::Quoted(quote, Escapes::Excluded),
                    _ => spelling,
                };
                format!("{} & ~{}", self.spell(left, spelling)?, self.spell(right, excluded)?)
            }
            Node::Repeat(item, min, max) => repeat(&self.spell(item, spelling)?, *min, *max),
        };
        self.terminal(body)
    }

    fn spell_json_literal(&mut self, text: &str, quote: Quote, escapes: Escapes) -> Result<String> {
        let has_escapes = |character| escapes == Escapes::Excluded || !is_plain(character);
        let mut parts = Vec::new();
        for piece in text.split_inclusive(has_escapes) {
            let plain = piece.trim_end_matches(has_escapes);
            parts.extend((!plain.is_empty()).then(|| literal(plain)));
            if let Some(character) = piece[plain.len()..].chars().next() {
                self.budget.spend(1)?;
                parts.push(self.terminal(json_class(&[(character, character)], quote, escapes))?);
            }
        }
        Ok(parts.join(" "))
    }
}

/// Whether JSON encoders all write the character as it is. Some escape those that mean something in HTML.
fn is_plain(character: char) -> bool {
    matches!(character, ' '..='~') && !r#""\/<>&'=+`"#.contains(character)
}

pub fn class_source(ranges: impl Iterator<Item = (char, char)>) -> String {
    let range = |(first, last): (char, char)| format!(r"\x{{{:x}}}-\x{{{:x}}}", u32::from(first), u32::from(last));
    format!("[{}]", ranges.map(range).collect::<String>())
}

/// A Lark regex for one character of `ranges` inside a JSON string.
fn json_class(ranges: &[(char, char)], quote: Quote, escapes: Escapes) -> String {
    let class = |ranges: &[(char, char)]| {
        ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
    };
    let (mut unescaped, mut escaped) = (class(ranges), class(ranges));
    unescaped.difference(&class(match quote {
        Quote::Double => &[('\0', '\x1F'), ('"', '"'), ('\\', '\\')],
        Quote::Single => &[('\0', '\x08'), ('\x0B', '\x0C'), ('\x0E', '\x1F'), ('\'', '\''), ('\\', '\\')],
    }));
    let all_plain = ranges.iter().all(|&(first, last)| (first..=last).all(is_plain));
    if escapes == Escapes::Key || (escapes == Escapes::Value && all_plain) {
        let plain = (' '..='~').filter(|&character| is_plain(character));
        escaped.difference(&ClassUnicode::new(plain.map(|character| ClassUnicodeRange::new(character, character))));
    }

    let mut ways = Vec::new();
    if !unescaped.ranges().is_empty() {
        ways.push(class_source(unescaped.iter().map(|range| (range.start(), range.end()))));
    }
    for (character, letter) in SHORT_ESCAPES.into_iter().chain((quote == Quote::Single).then_some(('\'', "'"))) {
        if ranges.iter().any(|&(first, last)| (first..=last).contains(&character)) {
            ways.push(format!(r"\\{letter}"));
        }
    }
    let codes: Vec<String> =
        escaped.iter().flat_map(|range| utf16_codes(range.start().into(), range.end().into())).collect();
    if !codes.is_empty() {
        ways.push(format!(r"\\u(?:{})", codes.join("|")));
    }
    format!("/{}/", ways.join("|"))
}

/// Patterns for what follows `\u` in the escapes of the code points `first..=last`.
fn utf16_codes(first: u32, last: u32) -> Vec<String> {
    let mut codes = Vec::new();
    for (low, high) in [(0, 0xD7FF), (0xE000, 0xFFFF)] {
        if first.max(low) <= last.min(high) {
            codes.push(hex_range(first.max(low), last.min(high), 4));
        }
    }
    if last >= 0x10000 {
        for [(lead_first, lead_last), (trail_first, trail_last)] in
            split_range(first.max(0x10000) - 0x10000, last - 0x10000, 0x400)
        {
            let lead = hex_range(0xD800 + lead_first, 0xD800 + lead_last, 4);
            codes.push(format!(r"{lead}\\u{}", hex_range(0xDC00 + trail_first, 0xDC00 + trail_last, 4)));
        }
    }
    codes
}

/// A pattern for the numbers `first..=last`, written with `digits` hexadecimal digits of either case.
fn hex_range(first: u32, last: u32, digits: u32) -> String {
    if digits == 0 {
        return String::new();
    }
    let alternative = |[(high_first, high_last), (low_first, low_last)]: [(u32, u32); 2]| {
        let digit = |value| if value < 10 { format!("{value}") } else { format!("{value:x}{value:X}") };
        let high: String = (high_first..=high_last).map(digit).collect();
        format!("[{high}]{}", hex_range(low_first, low_last, digits - 1))
    };
    let alternatives: Vec<String> =
        split_range(first, last, 16u32.pow(digits - 1)).into_iter().map(alternative).collect();
    if let [only] = &alternatives[..] { only.clone() } else { format!("(?:{})", alternatives.join("|")) }
}

/// Covers `first..=last` with blocks, each a range of quotients by `unit` and a range of remainders.
fn split_range(first: u32, last: u32, unit: u32) -> Vec<[(u32, u32); 2]> {
    let (mut high_first, mut high_last) = (first / unit, last / unit);
    if high_first == high_last {
        return vec![[(high_first, high_last), (first % unit, last % unit)]];
    }
    let mut blocks = Vec::new();
    if !first.is_multiple_of(unit) {
        blocks.push([(high_first, high_first), (first % unit, unit - 1)]);
        high_first += 1;
    }
    if last % unit != unit - 1 {
        blocks.push([(high_last, high_last), (0, last % unit)]);
        high_last -= 1;
    }
    if high_first <= high_last {
        blocks.push([(high_first, high_last), (0, unit - 1)]);
    }
    blocks
}
