//! Reads JSON text a byte at a time, without building its values.

const MAX_DEPTH: usize = 64;
/// A parsed value takes up to 50 times the memory of its text, so the size of the body is no limit by itself.
const MAX_VALUES: usize = 1 << 20;

/// Follows the brackets and strings of JSON text, a byte at a time. It checks nothing else.
#[derive(Debug, Clone, Copy, Default)]
pub struct Nesting {
    pub depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Returns whether `byte` stands outside any string.
    pub fn take(&mut self, byte: u8) -> bool {
        if self.in_string {
            self.in_string = self.escaped || byte != b'"';
            self.escaped = !self.escaped && byte == b'\\';
            return false;
        }
        match byte {
            b'"' => self.in_string = true,
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        !self.in_string
    }

    /// The state after `text`, in which JSON may stand among prose. Quotes in the prose start no string, and one that
    /// only seems to, as in `[3" nail]`, lasts until the line ends. Only a call's arguments may have raw line ends.
    pub fn after(mut self, text: &str, is_in_arguments: bool) -> Self {
        for byte in text.bytes() {
            if byte == b'\n' && !is_in_arguments {
                self = Self { depth: self.depth, ..Self::default() };
            } else if self.depth > 0 || byte != b'"' {
                self.take(byte);
            }
        }
        self
    }

    pub fn is_in_string(self) -> bool {
        self.in_string
    }
}

/// The strings, words and punctuation of `json`.
pub fn tokens(mut json: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        json = json.trim_ascii_start();
        let mut nesting = Nesting::default();
        let is_end = |byte: u8| nesting.take(byte) && (byte.is_ascii_whitespace() || b"{}[]:,".contains(&byte));
        let (token, rest) = json.split_at_checked(json.bytes().position(is_end).unwrap_or(json.len()).max(1))?;
        json = rest;
        Some(token)
    })
}

/// `json` without the blank space between its tokens.
pub fn compact(json: &str) -> String {
    tokens(json).collect()
}

/// Refuses JSON that is nested too deeply or has too many values, before any of it is built.
#[derive(Default)]
pub struct ShapeLimit {
    /// In all the texts that were checked.
    values: usize,
    nesting: Nesting,
}

impl ShapeLimit {
    /// Checks one more whole text.
    pub fn check(&mut self, json: &[u8]) -> Result<(), String> {
        self.nesting = Nesting::default();
        self.take(json)
    }

    /// Checks the next piece of a text.
    pub fn take(&mut self, piece: &[u8]) -> Result<(), String> {
        for &byte in piece {
            self.values += usize::from(self.nesting.take(byte) && matches!(byte, b',' | b'[' | b'{'));
            if self.nesting.depth > MAX_DEPTH {
                return Err(format!("is nested more than {MAX_DEPTH} levels deep"));
            }
            if self.values > MAX_VALUES {
                return Err(format!("has more than {MAX_VALUES} values"));
            }
        }
        Ok(())
    }
}
