//! Regular expressions over characters, with intersection and difference.

mod parse;
mod solver;
mod spelling;

use std::rc::Rc;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

pub use solver::Solver;
pub use spelling::{Escapes, Quote, Spelling};

/// Expressions are walked by recursion, on threads with ordinary stacks.
const MAX_DEPTH: usize = 256;

/// Clones share their nodes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Regex {
    node: Rc<Node>,
    /// The work of visiting every node, which counts a shared one each time.
    size: usize,
    depth: usize,
}

#[derive(PartialEq, Eq, Hash)]
pub enum Node {
    Literal(String),
    /// One character from these inclusive ranges.
    Class(Vec<(char, char)>),
    Concat(Vec<Regex>),
    /// With no alternatives, it matches nothing.
    Or(Vec<Regex>),
    And(Regex, Regex),
    Except(Regex, Regex),
    Repeat(Regex, u64, Option<u64>),
    AnyBytes,
}

impl Regex {
    fn new(node: Node) -> Self {
        let inner = match &node {
            Node::Literal(text) => text.len() / 4,
            Node::Class(ranges) => ranges.len(),
            Node::AnyBytes => 0,
            Node::Concat(parts) | Node::Or(parts) => parts.iter().map(Self::size).fold(0, usize::saturating_add),
            Node::And(left, right) | Node::Except(left, right) => left.size.saturating_add(right.size),
            Node::Repeat(item, ..) => item.size,
        };
        let inner_depth = match &node {
            Node::Literal(_) | Node::Class(_) | Node::AnyBytes => 0,
            Node::Concat(parts) | Node::Or(parts) => parts.iter().map(|part| part.depth).max().unwrap_or(0),
            Node::And(left, right) | Node::Except(left, right) => left.depth.max(right.depth),
            Node::Repeat(item, ..) => item.depth,
        };
        Self { node: Rc::new(node), size: inner.saturating_add(1), depth: inner_depth + 1 }
    }

    pub fn literal(text: impl Into<String>) -> Self {
        Self::new(Node::Literal(text.into()))
    }

    pub fn range(first: char, last: char) -> Self {
        if first <= last { Self::new(Node::Class(vec![(first, last)])) } else { Self::nothing() }
    }

    /// One character that is in the inclusive `ranges`, or that is in none of them if `negated`.
    pub fn class(ranges: Vec<(char, char)>, negated: bool) -> Self {
        let mut class = ClassUnicode::new(ranges.into_iter().map(|(first, last)| ClassUnicodeRange::new(first, last)));
        if negated {
            class.negate();
        }
        let ranges: Vec<_> = class.iter().map(|range| (range.start(), range.end())).collect();
        if ranges.is_empty() { Self::nothing() } else { Self::new(Node::Class(ranges)) }
    }

    pub fn any_char() -> Self {
        Self::range('\0', char::MAX)
    }

    pub fn any_text() -> Self {
        Self::any_char().repeat(0, None)
    }

    /// The texts that begin with a match, for the right side of [`Regex::except`] only.
    ///
    /// With any bytes after the match, the lexer sees at once that nothing is left. With any *text* there, it would
    /// have to search all that the left side allows, which runs out of fuel under a large `maxLength`.
    pub fn as_excluded_prefix(&self) -> Self {
        Self::concat([self.clone(), Self::new(Node::AnyBytes)])
    }

    pub fn nothing() -> Self {
        Self::new(Node::Or(Vec::new()))
    }

    pub fn concat(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts: Vec<Self> = parts.into_iter().filter(|part| part.as_literal() != Some("")).collect();
        if parts.iter().any(Self::is_nothing) {
            return Self::nothing();
        }
        if let Some(text) = parts.iter().map(Self::as_literal).collect::<Option<String>>() {
            return Self::literal(text);
        }
        if parts.len() == 1 { parts.remove(0) } else { Self::new(Node::Concat(parts)) }
    }

    pub fn any_of(alternatives: impl IntoIterator<Item = Self>) -> Self {
        let mut alternatives: Vec<Self> = alternatives.into_iter().filter(|regex| !regex.is_nothing()).collect();
        if alternatives.len() == 1 { alternatives.remove(0) } else { Self::new(Node::Or(alternatives)) }
    }

    pub fn and(self, other: Self) -> Self {
        if self.is_nothing() || other.is_any_text() {
            self
        } else if other.is_nothing() || self.is_any_text() {
            other
        } else {
            Self::new(Node::And(self, other))
        }
    }

    pub fn except(self, other: Self) -> Self {
        if self.is_nothing() || other.is_nothing() { self } else { Self::new(Node::Except(self, other)) }
    }

    pub fn repeat(self, min: u64, max: Option<u64>) -> Self {
        match max {
            Some(max) if max < min => Self::nothing(),
            _ if self.is_nothing() && min == 0 => Self::literal(""),
            _ if self.is_nothing() => self,
            _ => Self::new(Node::Repeat(self, min, max)),
        }
    }

    pub fn optional(self) -> Self {
        self.repeat(0, Some(1))
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn size(&self) -> usize {
        self.size
    }

    fn is_too_deep(&self) -> bool {
        self.depth > MAX_DEPTH
    }

    /// The same texts, in a form that [`Regex::concat`] shares. It would copy a literal for each use.
    fn shared(self) -> Self {
        if self.as_literal().is_some_and(|text| !text.is_empty()) { Self::new(Node::Concat(vec![self])) } else { self }
    }

    pub fn as_literal(&self) -> Option<&str> {
        if let Node::Literal(text) = &*self.node { Some(text) } else { None }
    }

    /// Whether it is [`Regex::nothing`]. An intersection may be empty too, which only a [`Solver`] can tell.
    pub fn is_nothing(&self) -> bool {
        matches!(&*self.node, Node::Or(alternatives) if alternatives.is_empty())
    }

    pub fn is_any_text(&self) -> bool {
        let Node::Repeat(item, 0, None) = &*self.node else { return false };
        matches!(&*item.node, Node::Class(ranges) if ranges == &[('\0', char::MAX)])
    }
}
