//! Parsers for the kinds of value that several options take.

use bytesize::ByteSize;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

/// Each value's name, meaning and help.
pub type Choices<T> = &'static [(&'static str, T, &'static str)];

pub fn one_of<T: Copy + Send + Sync + 'static>(choices: Choices<T>) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|(name, _, help)| PossibleValue::new(name).help(help)))
        .map(move |given| choices.iter().find(|choice| choice.0 == given).expect("clap takes only these").1)
}

/// Other servers take a bare number for gigabytes. As bytes, it would quietly turn a tier off.
pub fn size(text: &str) -> Result<ByteSize, String> {
    match text.trim().parse::<f64>() {
        Ok(number) if number > 0.0 && number < 4096.0 => Err(format!("give a unit, as in {number}GiB or {number}MiB")),
        _ => text.trim().parse(),
    }
}
