//! Switches that a template looks for in the text of messages, such as SmolLM3's `/think`.
//!
//! Templates find and delete them by plain search, which also hits `</think>` and `example.com/thinking`. So where a
//! switch is only part of a word, it is broken up while the template runs.

use crate::tokenizer::unguessable;

const KNOWN: [&str; 3] = ["/think", "/no_think", "/system_override"];
/// A switch may end a sentence or a clause.
const PUNCTUATION: [char; 4] = ['.', ',', ';', '!'];

pub(super) struct TextSwitches {
    spellings: Vec<&'static str>,
    /// Stands after the slash of what only looks like a switch.
    separator: String,
}

impl TextSwitches {
    /// Those that a template's `source` has as string literals.
    pub fn of(source: &str) -> Self {
        let is_literal =
            |switch: &&str| ['"', '\''].iter().any(|quote| source.contains(&format!("{quote}{switch}{quote}")));
        Self { spellings: KNOWN.into_iter().filter(is_literal).collect(), separator: unguessable() }
    }

    /// Hides the switches in `text` that are not words of their own. The `seam`, which may be empty, counts as nothing.
    pub fn hide_embedded(&self, text: &str, seam: &str) -> String {
        let hide = |word: &str| {
            let bare = word.trim_end();
            let bare = bare.strip_suffix(seam).unwrap_or(bare).trim_end_matches(PUNCTUATION);
            let embedded = self.spellings.iter().filter(|&&switch| switch != bare);
            embedded.fold(word.to_owned(), |word, switch| {
                word.replace(switch, &format!("/{}{}", self.separator, &switch[1..]))
            })
        };
        if !self.spellings.iter().any(|switch| text.contains(switch)) {
            return text.to_owned();
        }
        text.split_inclusive(char::is_whitespace).map(hide).collect()
    }

    /// Undoes [`hide_embedded`](Self::hide_embedded) in what the template wrote.
    pub fn restore(&self, rendered: &str) -> String {
        rendered.replace(&self.separator, "")
    }
}
