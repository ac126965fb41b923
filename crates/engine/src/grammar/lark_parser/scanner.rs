//! Reads the names, strings, patterns and symbols of a Lark source. Each method also skips the space after what it reads.

/// The error is the cause, without its line.
pub type Parsed<T> = Result<T, String>;

pub struct Scanner<'a> {
    /// What has not been read.
    pub rest: &'a str,
}

impl<'a> Scanner<'a> {
    /// Moves on by `length` bytes, and past the spaces and the comment that follow them on their line.
    fn advance(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest.trim_start_matches([' ', '\t', '\r']);
        if self.rest.starts_with('#') || self.rest.starts_with("//") {
            self.rest = self.rest.trim_start_matches(|character| character != '\n');
        }
        taken
    }

    pub fn skip_blank_lines(&mut self) {
        self.advance(0);
        while self.symbol("\n") {}
    }

    /// Takes `text`, if it comes next.
    pub fn symbol(&mut self, text: &str) -> bool {
        self.rest.starts_with(text).then(|| self.advance(text.len())).is_some()
    }

    pub fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.symbol(text) { Ok(()) } else { Err(self.expected(text)) }
    }

    /// Takes the `|` before another alternative, which may be on a later line.
    pub fn bar(&mut self) -> bool {
        let start = self.rest;
        self.skip_blank_lines();
        let found = self.symbol("|");
        if !found {
            self.rest = start;
        }
        found
    }

    pub fn name(&mut self) -> Parsed<&'a str> {
        let is_in_name = |character: char| character.is_ascii_alphanumeric() || "_-".contains(character);
        let length = self.rest.find(|character| !is_in_name(character)).unwrap_or(self.rest.len());
        // The hyphen of an arrow is not part of a name.
        let length = self.rest[..length].trim_end_matches('-').len();
        if length == 0 { Err(self.expected("a name")) } else { Ok(self.advance(length)) }
    }

    pub fn count(&mut self) -> Option<u64> {
        let length = self.rest.find(|character: char| !character.is_ascii_digit()).unwrap_or(self.rest.len());
        let count = self.rest[..length].parse().ok()?;
        self.advance(length);
        Some(count)
    }

    /// The text of a string, and whether it ignores case. Its escapes are JSON's and `\xHH`.
    pub fn string(&mut self) -> Parsed<(String, bool)> {
        let (inside, flags) = self.enclosed('"', "i")?;
        let pieces: Vec<String> = inside.split(r"\\").map(|piece| piece.replace(r"\x", r"\u00")).collect();
        let text = serde_json::from_str(&format!("\"{}\"", pieces.join(r"\\")));
        Ok((text.map_err(|_| "a string has an unknown escape or a control character")?, !flags.is_empty()))
    }

    /// A pattern between slashes, with its flags moved inside it.
    pub fn pattern(&mut self) -> Parsed<String> {
        let (inside, flags) = self.enclosed('/', "imsux")?;
        Ok(if flags.is_empty() { inside.to_owned() } else { format!("(?{flags}){inside}") })
    }

    /// What stands between two of `mark`, and those of the `flags` that follow.
    fn enclosed(&mut self, mark: char, flags: &str) -> Parsed<(&'a str, &'a str)> {
        let inside = self.rest.strip_prefix(mark).ok_or_else(|| self.expected(&mark.to_string()))?;
        let mut is_escaped = false;
        let is_end = |character| {
            let is_end = character == mark && !is_escaped;
            is_escaped = !is_escaped && character == '\\';
            is_end
        };
        let (inside, after) = inside.split_once(is_end).ok_or("a string or a pattern is not closed")?;
        let rest = after.trim_start_matches(|flag| flags.contains(flag));
        self.advance(self.rest.len() - rest.len());
        Ok((inside, &after[..after.len() - rest.len()]))
    }

    pub fn expected(&self, what: &str) -> String {
        match self.rest.chars().next() {
            Some(found) => format!("expected {what}, but found {found:?}"),
            None => format!("expected {what}, but the grammar ends"),
        }
    }
}
