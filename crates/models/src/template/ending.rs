//! Changes how a rendered prompt ends.

use crate::tokenizer::Marks;

/// Text that takes the place of a prompt's last characters. Both are marked.
#[derive(Default)]
pub(super) struct NewEnding {
    old: String,
    new: String,
}

impl NewEnding {
    /// What makes `changed` of `prompt`.
    pub fn between(prompt: &str, changed: &str, marks: &Marks) -> Self {
        let shared = prompt.chars().zip(changed.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
        Self { old: marks.mark_source(&prompt[shared..]), new: marks.mark_source(&changed[shared..]) }
    }

    /// A prompt that ends otherwise stays as it is.
    pub fn apply(&self, prompt: String) -> String {
        prompt.strip_suffix(&self.old).map(|start| [start, &self.new].concat()).unwrap_or(prompt)
    }
}
