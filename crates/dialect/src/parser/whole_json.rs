//! Reads JSON calls that stray from their format, such as with the name last. They are held until they are whole.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::json::{Nesting, tokens};

pub(super) enum Scan {
    Open,
    /// The object or array ends after so many bytes.
    Closed(usize),
    NotJson,
}

/// Reads on in an object or an array.
pub(super) fn scan(text: &str, nesting: &mut Nesting) -> Scan {
    for (index, byte) in text.bytes().enumerate() {
        let begun = nesting.depth > 0;
        let outside_strings = nesting.take(byte);
        match nesting.depth {
            0 if begun => return Scan::Closed(index + 1),
            0 if !byte.is_ascii_whitespace() => return Scan::NotJson,
            _ if outside_strings && (byte == b'<' || !byte.is_ascii()) => return Scan::NotJson,
            _ => {}
        }
    }
    Scan::Open
}

#[derive(Deserialize)]
struct Call<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

pub(super) struct WholeCall {
    pub name: String,
    pub arguments: String,
    pub has_name_last: bool,
}

/// The calls in `json`, if it is one or a list of them. Without a marker before it, an object that
/// only has a name is more likely an answer.
pub(super) fn calls(json: &str, has_marker: bool) -> Option<Vec<WholeCall>> {
    let calls: Vec<&RawValue> =
        serde_json::from_str(json).or_else(|_| serde_json::from_str(json).map(|call| vec![call])).ok()?;
    let read = |call: &RawValue| {
        let has_name_last = tokens(call.get()).nth(1) != Some("\"name\"");
        let call: Call = serde_json::from_str(call.get()).ok().filter(|_| call.get().starts_with('{'))?;
        let arguments = match call.arguments.map(RawValue::get) {
            // Some models write the arguments as OpenAI sends them, in a string.
            Some(raw) => serde_json::from_str(raw).unwrap_or_else(|_| raw.to_owned()),
            None => has_marker.then(|| "{}".to_owned())?,
        };
        serde_json::from_str::<Map<String, Value>>(&arguments).is_ok().then_some(WholeCall {
            name: call.name,
            arguments,
            has_name_last,
        })
    };
    calls.into_iter().map(read).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}
