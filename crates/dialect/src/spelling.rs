//! Spells the arguments of an earlier call as the model did, so that its turn is found in the cache.

use rekindle_models::{python_json, spelled};
use serde_json::{Map, Number, Value};

use crate::call_id::{Layout, Spelling};
use crate::json::tokens;
use crate::message::Call;
use crate::string::{decode, next_unit, push_escaped};

/// Deeper values get no more indentation, so that a small request cannot make a huge prompt.
const MAX_INDENTS: usize = 8;

impl Call {
    /// The arguments as the model wrote them, or else as templates do. Numbers keep their digits.
    pub(crate) fn json(&self) -> String {
        let (text, told) = (self.arguments.trim(), Spelling::of_id(&self.id));
        let Spelling { layout, is_ascii, is_quoted, .. } = told.unwrap_or_default();
        // An id tells only of the escapes at the start, so later ones are the model's. Python's clients add their own.
        let has_its_escapes = if told.is_some() { text.is_ascii() || !is_ascii } else { !text.contains("\\u") };
        let is_as_written = Layout::of(text) == layout && has_its_escapes;
        let json = if is_as_written || !self.has_object() { text.to_owned() } else { lay_out(text, layout, is_ascii) };
        if is_quoted { quoted(&json) } else { json }
    }

    /// The arguments for a template. Broken ones are an empty object to it, but for `tojson`.
    pub(crate) fn for_template(&self) -> Value {
        let keep_digits = |token: &str| {
            let is_respelled = |number: Number| python_json(&number.into(), [",", ":"], false) != token;
            if token.parse().is_ok_and(is_respelled) {
                spelled(Value::Null, token).to_string()
            } else {
                token.to_owned()
            }
        };
        let fields = self.has_object().then(|| serde_json::from_str(&respell(&self.arguments, keep_digits)).ok());
        spelled(Value::Object(fields.flatten().unwrap_or_default()), &self.json())
    }

    /// The arguments as Python's keyword arguments.
    pub(crate) fn keywords(&self) -> String {
        let (mut depth, mut is_key) = (0, true);
        let text = if self.has_object() { &self.arguments } else { "{}" };
        let written = respell(text, |token| {
            depth += i32::from(matches!(token, "{" | "[")) - i32::from(matches!(token, "}" | "]"));
            let was_key = depth == 1 && std::mem::replace(&mut is_key, matches!(token, "{" | ","));
            match token {
                ":" if depth == 1 => "=".to_owned(),
                "," | ":" => format!("{token} "),
                "true" => "True".to_owned(),
                "false" => "False".to_owned(),
                "null" => "None".to_owned(),
                _ if was_key => token.trim_matches('"').to_owned(),
                _ => token.to_owned(),
            }
        });
        written[1..written.len() - 1].to_owned()
    }

    fn has_object(&self) -> bool {
        serde_json::from_str::<Map<String, Value>>(&self.arguments).is_ok()
    }
}

fn lay_out(json: &str, layout: Layout, is_ascii: bool) -> String {
    let (mut depth, mut previous) = (0, ' ');
    respell(json, |token| {
        let first = token.chars().next().unwrap_or_default();
        let (closes, is_first_item) = (matches!(first, '}' | ']'), matches!(previous, '{' | '['));
        depth = depth + usize::from(is_first_item) - usize::from(closes);
        let gap = match layout {
            Layout::Indented(width) if previous == ',' || closes != is_first_item => {
                format!("\n{}", " ".repeat(width * depth.min(MAX_INDENTS)))
            }
            Layout::Spaced | Layout::Indented(_) if matches!(previous, ',' | ':') => " ".to_owned(),
            _ => String::new(),
        };
        previous = first;
        let write = |unit: u16| if unit < 0x80 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        gap + &if is_ascii { token.encode_utf16().map(write).collect() } else { token.to_owned() }
    })
}

/// `json` in a string. Escapes of what is not ASCII stay as they are, as the reader of such a string left them.
fn quoted(mut json: &str) -> String {
    let mut quoted = String::from('"');
    while let Some(unit) = next_unit(&mut json) {
        if decode(unit).is_ascii() { push_escaped(&mut quoted, unit) } else { quoted.push_str(unit) }
    }
    push_escaped(&mut quoted, json);
    quoted + "\""
}

/// Joins what `write` makes of each token of valid `json`. Its strings lose the escapes that they do not need.
fn respell(json: &str, mut write: impl FnMut(&str) -> String) -> String {
    let plain = |token: &str| serde_json::from_str::<String>(token).ok().map(|text| Value::from(text).to_string());
    let unescaped = |token: &str| if token.contains('\\') { plain(token) } else { None };
    tokens(json).map(|token| write(unescaped(token).as_deref().unwrap_or(token))).collect()
}
