//! The error of a call whose options are wrong.

/// A call that cannot work whatever the files and the machine hold. It exits with status 2, as clap's refusals do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongCall(pub String);

impl WrongCall {
    /// Spells a field of a request or a recipe as its option.
    pub fn of_field(field: &str, reason: &str) -> Self {
        Self(format!("--{} {reason}", field.replace('_', "-")))
    }
}
