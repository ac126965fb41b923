//! What a reply is split into.

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// The start of a call.
    Call {
        id: String,
        name: String,
    },
    /// More of the latest call's arguments, as JSON.
    Arguments(String),
}

/// How a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// The model was done.
    OfTurn,
    /// A limit or a stop string came first.
    CutShort,
}

/// Appends `text` as a `piece`, unless it is empty.
pub fn emit(pieces: &mut Vec<Piece>, piece: fn(String) -> Piece, text: &str) {
    if !text.is_empty() {
        pieces.push(piece(text.to_owned()));
    }
}
