//! The inside of JSON strings, a piece at a time.

/// Moves `text`, which is inside a JSON string, past its next character or escape, and returns that as it is written.
/// `None` if it takes more text. A pair of surrogates counts as one escape.
pub(crate) fn next_unit<'a>(text: &mut &'a str) -> Option<&'a str> {
    let characters = match text.as_bytes() {
        [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', _, _, after, ..] if *after != b'\\' => 6,
        [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
        [b'\\', b'u', ..] => 6,
        [b'\\', ..] => 2,
        _ => 1,
    };
    let (last, character) = text.char_indices().nth(characters - 1)?;
    let (unit, rest) = text.split_at(last + character.len_utf8());
    *text = rest;
    Some(unit)
}

/// What a [unit](next_unit) stands for. An escape that JSON does not know stands for itself.
pub(crate) fn decode(unit: &str) -> String {
    let decoded = || serde_json::from_str(&format!("\"{unit}\"")).ok();
    unit.starts_with('\\').then(decoded).flatten().unwrap_or_else(|| unit.to_owned())
}

/// Appends `text` as the inside of a JSON string.
pub(crate) fn push_escaped(json: &mut String, text: &str) {
    let quoted = serde_json::Value::from(text).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}

/// Takes the input of a custom tool out of its call's JSON, where it is the first value.
#[derive(Clone, Default)]
pub struct CustomInput {
    held: String,
    /// The key has two, and the value is between the third and the fourth.
    quotes: usize,
}

impl CustomInput {
    /// Takes more of the arguments, and returns more of the input.
    pub fn push(&mut self, json: &str) -> String {
        self.held.push_str(json);
        let (mut rest, mut input) = (self.held.as_str(), String::new());
        while let Some(unit) = next_unit(&mut rest) {
            match unit {
                "\"" => self.quotes += 1,
                _ if self.quotes == 3 => input += &decode(unit),
                _ => {}
            }
        }
        self.held = rest.to_owned();
        input
    }
}
