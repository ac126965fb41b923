//! Rows of JSON. Their values are written out again as they were spelled, because parsing is lossy: an id of 24 digits
//! would come back as `1.2345678901234568e23`, and the version `1.10` as `1.1`.

use std::collections::HashMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::record::{Content, STATE_FIELD};

/// The items of an array, or else the whole value.
pub fn items(text: &str) -> serde_json::Result<Vec<Content>> {
    if !text.trim_start().starts_with('[') {
        return Ok(vec![row(text)?]);
    }
    serde_json::from_str::<Vec<&RawValue>>(text)?.into_iter().map(|item| row(item.get())).collect()
}

pub fn line(text: &str) -> Result<Content, String> {
    row(text).map_err(|error| {
        let hint = if error.is_eof() { "; a value that spans several lines needs --input json" } else { "" };
        format!("it is not JSON: {}{hint}", error.to_string().replace(" at line 1 column ", " at column "))
    })
}

fn row(text: &str) -> serde_json::Result<Content> {
    let value: Value = serde_json::from_str(text)?;
    let fields: HashMap<String, &RawValue> = if value.is_object() {
        serde_json::from_str(text)?
    } else {
        HashMap::from([(STATE_FIELD.to_owned(), serde_json::from_str(text)?)])
    };
    let lossy = fields.into_iter().filter(|(_, json)| !json.get().starts_with('"'));
    Ok(Content { value, verbatim: lossy.map(|(name, json)| (name, compact(json.get()))).collect() })
}

/// Removes the white space between tokens, so that a value fits on one line.
fn compact(json: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
    let is_kept = |character: &char| {
        in_string ^= *character == '"' && !escaped;
        escaped = *character == '\\' && !escaped;
        in_string || !character.is_ascii_whitespace()
    };
    json.chars().filter(is_kept).collect()
}
