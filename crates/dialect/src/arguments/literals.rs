//! Reads Python's keyword arguments, and Gemma 4's objects. Both differ from JSON only in their keys, strings and words.

use std::mem::take;

use serde_json::Value;

use super::scalar;
use crate::string::push_escaped;

/// The longest first.
const PYTHON_QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];

#[derive(Clone)]
pub(crate) struct LiteralReader {
    /// Gemma's marker for both ends of a raw string. Python has none.
    delimiter: Option<String>,
    /// The JSON bracket that closes each open object or array.
    open: Vec<char>,
    has_begun: bool,
    expects_key: bool,
    /// A comma is written only once something follows it, since Python allows one at the end.
    has_comma: bool,
    /// What ends the string that is being read.
    quote: Option<String>,
}

impl LiteralReader {
    pub fn python() -> Self {
        Self { delimiter: None, open: Vec::new(), has_begun: false, expects_key: true, has_comma: false, quote: None }
    }

    pub fn delimited(delimiter: String) -> Self {
        Self { delimiter: Some(delimiter), ..Self::python() }
    }

    pub fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        // Keyword arguments have no bracket of their own.
        if !std::mem::replace(&mut self.has_begun, true) && self.delimiter.is_none() {
            self.open.push('}');
            json.push('{');
        }
        loop {
            let progress = match self.quote.take() {
                Some(quote) => self.read_string(quote, text, json),
                None => self.read_token(text, json),
            };
            if progress.is_none() || self.open.is_empty() {
                return progress.is_some();
            }
        }
    }

    /// `None` if it takes more text.
    fn read_token(&mut self, text: &mut &str, json: &mut String) -> Option<()> {
        *text = text.trim_ascii_start();
        let first = text.chars().next()?;
        let quotes = self.delimiter.as_deref().map_or(PYTHON_QUOTES.to_vec(), |delimiter| vec![delimiter]);
        if quotes.iter().any(|quote| quote.len() > text.len() && quote.starts_with(*text)) {
            return None;
        }
        let quote = quotes.into_iter().find(|quote| text.starts_with(quote)).map(str::to_owned);
        let is_python = self.delimiter.is_none();
        let (length, written) = match first {
            ',' => {
                (self.has_comma, self.expects_key) = (true, self.open.last() == Some(&'}'));
                *text = &text[1..];
                return Some(());
            }
            '}' | ']' | ')' => {
                self.has_comma = false;
                let closer = self.open.pop();
                // The parenthesis after keyword arguments is the call's own.
                (usize::from(!(is_python && self.open.is_empty())), String::from_iter(closer))
            }
            ':' | '=' if self.expects_key => {
                self.expects_key = false;
                (1, ": ".to_owned())
            }
            '{' | '[' | '(' => {
                self.expects_key = first == '{';
                self.open.push(if first == '{' { '}' } else { ']' });
                (1, if first == '{' { "{" } else { "[" }.to_owned())
            }
            _ if quote.is_some() => {
                self.quote = quote;
                (self.quote.as_ref().map_or(0, String::len), "\"".to_owned())
            }
            _ => {
                let key_end = if is_python && self.open.len() == 1 { '=' } else { ':' };
                let ends = if self.expects_key { [key_end, ',', '}', ')'] } else { [',', '}', ']', ')'] };
                let word = &text[..text.find(ends)?];
                let literal = scalar(word.trim_end()).filter(|_| !self.expects_key).map(str::to_owned);
                // Any other word where a value should stand is left as it is, so that the call is seen to be broken.
                let other =
                    || if self.expects_key { Value::from(word.trim_end()).to_string() } else { word.to_owned() };
                (word.len(), literal.unwrap_or_else(other))
            }
        };
        json.extend([if take(&mut self.has_comma) { ", " } else { "" }, &written]);
        *text = &text[length..];
        Some(())
    }

    /// Reads one character or escape of a string, or its end.
    fn read_string(&mut self, quote: String, text: &mut &str, json: &mut String) -> Option<()> {
        let is_python = self.delimiter.is_none();
        let quote = self.quote.insert(quote);
        let first = text.chars().next()?;
        if quote.len() > text.len() && quote.starts_with(*text) {
            return None;
        }
        if let Some(rest) = text.strip_prefix(&**quote) {
            // LFM2.5's template does not escape quotes, so one that no punctuation follows is part of the string.
            if !is_python || matches!(rest.trim_ascii_start().chars().next()?, ',' | ':' | ')' | ']' | '}') {
                (self.quote, *text) = (None, rest);
                json.push('"');
                return Some(());
            }
        }
        if is_python && first == '\\' {
            *text = &text[python_escape(text, json)?..];
        } else {
            push_escaped(json, &text[..first.len_utf8()]);
            *text = &text[first.len_utf8()..];
        }
        Some(())
    }
}

/// Appends the escape at the start of `text` as JSON has it, and returns its length. `None` if it takes more text.
fn python_escape(text: &str, json: &mut String) -> Option<usize> {
    let digits = match text[1..].chars().next()? {
        '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' => {
            json.push_str(&text[..2]);
            return Some(2);
        }
        '\'' => {
            json.push('\'');
            return Some(2);
        }
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => 0,
    };
    let found = text.bytes().skip(2).take(digits).take_while(u8::is_ascii_hexdigit).count();
    if found < digits && text.len() == 2 + found {
        return None;
    }
    let code = text.get(2..2 + digits).filter(|_| found == digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
    match code.map(|code| (code, char::from_u32(code))) {
        Some((code @ ..=0xFFFF, _)) => json.push_str(&format!("\\u{code:04x}")),
        Some((_, Some(character))) => json.push(character),
        // Python keeps the backslash of an escape that it does not know.
        _ => {
            json.push_str("\\\\");
            return Some(1);
        }
    }
    Some(2 + digits)
}
