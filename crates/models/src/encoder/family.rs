//! The kinds of decision encoder.

use std::collections::BTreeMap;

#[derive(Debug, Clone, PartialEq)]
pub enum EncoderFamily {
    /// Decision-1.0 Kai, Lex and Route, which have a stack and a head for each type of question.
    Decision,
    /// One stack and one head serve all types.
    Laya(LayaSettings),
}

#[derive(Debug, Clone, PartialEq)]
pub struct LayaSettings {
    /// The most tokens that a question and its options may take.
    pub question_length: usize,
    /// By [`QuestionType`].
    pub temperatures: [f64; 3],
    /// By type and number of options, as in `choice:3-5`. These come first.
    pub bucket_temperatures: BTreeMap<String, f64>,
}
