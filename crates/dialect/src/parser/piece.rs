//! What a reply is split into.

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// The start of a call to the tool of this name.
    Call {
        id: String,
        name: String,
    },
    /// More of the latest call's arguments.
    Arguments(String),
}

/// Appends `text` as a `piece`, unless it is empty.
pub fn emit(pieces: &mut Vec<Piece>, piece: fn(String) -> Piece, text: &str) {
    if !text.is_empty() {
        pieces.push(piece(text.to_owned()));
    }
}
