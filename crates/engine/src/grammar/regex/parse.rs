//! Reads a pattern as ECMAScript does, which is what JSON Schema asks for. Anchors and look-aheads become intersections.

use fancy_regex::{Assertion, Expr, LookAround};
use llguidance::regex_to_lark;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, HirKind};

use super::{Node, Regex};

const MAX_PATTERN_BYTES: usize = 1 << 18;
/// Each assertion nests the rest of the pattern one level deeper.
const MAX_ASSERTIONS: usize = 128;
/// One `\p{L}` has some 700 ranges.
const MAX_CLASS_RANGES: usize = 1 << 18;
/// All but the line terminators.
const DOT: &str = r"[^\n\r\u2028\u2029]";

/// The error finishes the sentence "it cannot be used:".
type Parsed = Result<Regex, String>;

impl Regex {
    /// The texts that match `pattern` from their start to their end.
    pub fn full_match(pattern: &str) -> Parsed {
        Translator::default().followed_by(&parse(pattern)?, Position::Start, Self::literal(""))
    }

    /// The texts that a terminal of a Lark grammar matches. Its `pattern` is Rust's, and has no assertions.
    pub fn lark_terminal(pattern: &str) -> Parsed {
        let pattern = parse_as(pattern, str::to_owned)?;
        if has_assertion(&pattern) {
            return Err("an anchor or a look-around in a terminal cannot be enforced".to_owned());
        }
        Translator { is_rust: true, ..Translator::default() }.plain(&pattern)
    }

    /// The texts that have a match of `pattern` anywhere.
    pub fn search(pattern: &str) -> Parsed {
        let (pattern, mut translator) = (parse(pattern)?, Translator::default());
        if !has_assertion(&pattern) {
            return Ok(Self::concat([Self::any_text(), translator.plain(&pattern)?, Self::any_text()]));
        }
        let at_start = translator.followed_by(&pattern, Position::Start, Self::any_text())?;
        let later = translator.followed_by(&pattern, Position::Later, Self::any_text())?;
        Ok(Self::any_of([at_start, Self::concat([Self::any_char().repeat(1, None), later])]))
    }
}

fn parse(pattern: &str) -> Result<Expr, String> {
    parse_as(pattern, from_ecmascript)
}

fn parse_as(pattern: &str, to_rust: fn(&str) -> String) -> Result<Expr, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("the pattern is over {MAX_PATTERN_BYTES} bytes"));
    }
    let tree = Expr::parse_tree(&to_rust(pattern));
    tree.map(|tree| tree.expr).map_err(|error| format!("the pattern is not a regular expression ({error})"))
}

/// Escapes what is plain text in ECMAScript but syntax in Rust's patterns.
fn from_ecmascript(pattern: &str) -> String {
    let (mut rust, mut rest, mut in_class) = (String::new(), pattern, false);
    while let Some(next) = rest.chars().next() {
        let mut length = next.len_utf8();
        let mut replacement = None;
        match next {
            '\\' => {
                length += rest[1..].chars().next().map_or(0, char::len_utf8);
                replacement = match &rest[1..length] {
                    text @ ("<" | ">") => Some(text),
                    "0" => Some(r"\x00"),
                    _ => None,
                };
            }
            '[' if !in_class && rest.starts_with("[^]") => (length, replacement) = (3, Some(r"[\s\S]")),
            '[' if !in_class => in_class = true,
            // POSIX classes, such as `[:alpha:]`, are kept for pydantic, whose patterns are Rust's.
            '[' => match rest.strip_prefix("[:").map(|name| name.trim_start_matches(char::is_lowercase)) {
                Some(after) if after.starts_with(":]") => length = rest.len() - after.len() + 2,
                _ => replacement = Some(r"\["),
            },
            ']' => in_class = false,
            '&' if in_class => replacement = Some(r"\x26"),
            _ => {}
        }
        rust.push_str(replacement.unwrap_or(&rest[..length]));
        rest = &rest[length..];
    }
    rust
}

/// Where in the text a part of the pattern begins, which decides what `^` means there.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    Start,
    Later,
    Unknown,
}

#[derive(Default)]
struct Translator {
    /// `.`, `\d` and `\w` have Rust's meanings instead of ECMAScript's.
    is_rust: bool,
    assertions: usize,
    class_ranges: usize,
}

impl Translator {
    /// The texts that are a match of `expr` and then `rest`, which reaches to their end.
    fn followed_by(&mut self, expr: &Expr, position: Position, rest: Regex) -> Parsed {
        if rest.is_too_deep() {
            return Err("the pattern has too many groups around its anchors and look-aheads".to_owned());
        }
        if !has_assertion(expr) {
            return Ok(Regex::concat([self.plain(expr)?, rest]));
        }
        match expr {
            Expr::Group(inner) => self.followed_by(inner, position, rest),
            Expr::Concat(parts) => self.sequence(parts, position, rest),
            Expr::Alt(alternatives) => {
                let rest = rest.shared();
                let alternatives = alternatives.iter().map(|expr| self.followed_by(expr, position, rest.clone()));
                Ok(Regex::any_of(alternatives.collect::<Result<Vec<_>, _>>()?))
            }
            Expr::Repeat { child, lo: 0, hi: 1, .. } => {
                let rest = rest.shared();
                Ok(Regex::any_of([self.followed_by(child, position, rest.clone())?, rest]))
            }
            Expr::Repeat { .. } => Err("an anchor or look-around in a repeated group cannot be enforced".to_owned()),
            _ => self.assertion(expr, position, rest),
        }
    }

    fn sequence(&mut self, parts: &[Expr], position: Position, mut rest: Regex) -> Parsed {
        let is_zero_width = |part: &&Expr| matches!(part, Expr::Assertion(_) | Expr::LookAround(..));
        let leading = parts.iter().take_while(is_zero_width).count();
        // The plain parts since the last assertion, in reverse. Joining them at once keeps the expression shallow.
        let mut run = Vec::new();
        for (index, part) in parts.iter().enumerate().rev() {
            if has_assertion(part) {
                let here = if index <= leading || position == Position::Later { position } else { Position::Unknown };
                rest = self.followed_by(part, here, Regex::concat(run.drain(..).rev().chain([rest])))?;
            } else {
                run.push(self.plain(part)?);
            }
        }
        Ok(Regex::concat(run.into_iter().rev().chain([rest])))
    }

    fn assertion(&mut self, expr: &Expr, position: Position, rest: Regex) -> Parsed {
        self.assertions += 1;
        if self.assertions > MAX_ASSERTIONS {
            return Err("the pattern has too many anchors and look-aheads".to_owned());
        }
        match expr {
            Expr::Assertion(Assertion::StartText) => match position {
                Position::Start => Ok(rest),
                Position::Later => Ok(Regex::nothing()),
                Position::Unknown => Err("a ^ in the middle of a pattern cannot be enforced".to_owned()),
            },
            Expr::Assertion(Assertion::EndText) if rest.as_literal() == Some("") => Ok(rest),
            Expr::Assertion(Assertion::EndText) => Ok(rest.and(Regex::literal(""))),
            Expr::LookAround(ahead, LookAround::LookAhead) => {
                Ok(rest.and(self.followed_by(ahead, position, Regex::any_text())?))
            }
            Expr::LookAround(ahead, LookAround::LookAheadNeg) => {
                Ok(rest.except(self.followed_by(ahead, position, Regex::any_text())?))
            }
            Expr::LookAround(..) => Err("a look-around that looks behind cannot be enforced".to_owned()),
            _ => Err("a word boundary or a multi-line anchor cannot be enforced".to_owned()),
        }
    }

    /// Translates an expression without assertions.
    fn plain(&mut self, expr: &Expr) -> Parsed {
        let mut all = |parts: &[Expr]| parts.iter().map(|part| self.plain(part)).collect::<Result<Vec<_>, _>>();
        match expr {
            Expr::Empty => Ok(Regex::literal("")),
            Expr::Concat(parts) => Ok(Regex::concat(all(parts)?)),
            Expr::Alt(alternatives) => Ok(Regex::any_of(all(alternatives)?)),
            Expr::Group(inner) => self.plain(inner),
            Expr::Any { newline: true } => Ok(Regex::any_char()),
            Expr::Any { newline: false } => self.class(if self.is_rust { "." } else { DOT }, false),
            Expr::Literal { val, casei: false } => Ok(Regex::literal(val)),
            Expr::Literal { val, casei: true } => self.class(&regex_syntax::escape(val), true),
            Expr::Delegate { inner, casei, .. } if self.is_rust => self.class(inner, *casei),
            // `\d` and `\w` are ASCII in ECMAScript.
            Expr::Delegate { inner, casei, .. } => self.class(&regex_to_lark(inner, "dw"), *casei),
            Expr::Repeat { child, lo, hi, .. } => {
                Ok(self.plain(child)?.repeat(*lo as u64, (*hi != usize::MAX).then_some(*hi as u64)))
            }
            _ => Err("a backreference, an atomic group or a condition cannot be enforced".to_owned()),
        }
    }

    fn class(&mut self, source: &str, ignore_case: bool) -> Parsed {
        let invalid = || format!("{source} is not a class of characters");
        let class = ParserBuilder::new().case_insensitive(ignore_case).build().parse(source).map_err(|_| invalid())?;
        match class.kind() {
            HirKind::Literal(bytes) => Ok(Regex::literal(String::from_utf8_lossy(&bytes.0))),
            HirKind::Class(class) if class.is_empty() => Ok(Regex::nothing()),
            HirKind::Class(Class::Unicode(class)) => {
                self.class_ranges += class.ranges().len();
                if self.class_ranges > MAX_CLASS_RANGES {
                    return Err("the pattern has too many classes of characters".to_owned());
                }
                Ok(Regex::new(Node::Class(class.iter().map(|range| (range.start(), range.end())).collect())))
            }
            _ => Err(invalid()),
        }
    }
}

fn has_assertion(expr: &Expr) -> bool {
    match expr {
        Expr::Assertion(_) | Expr::LookAround(..) => true,
        Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().any(has_assertion),
        Expr::Group(inner) | Expr::Repeat { child: inner, .. } => has_assertion(inner),
        _ => false,
    }
}
