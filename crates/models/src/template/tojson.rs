//! The `tojson` filter of transformers, which is Python's `json.dumps`. Models were trained on its exact spacing.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::value::Spelled;

/// A request can set the variable that a template indents by.
const MAX_INDENT: usize = 64;

struct Writer {
    text: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

pub(super) fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(width) if width.is_integer() => Some(" ".repeat(width.as_usize().unwrap_or(0).min(MAX_INDENT))),
        text => text.map(|text| text.to_string().chars().take(MAX_INDENT).collect()),
    };
    let (item_separator, key_separator) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let mut writer = Writer {
        text: String::new(),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        item_separator,
        key_separator,
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.text)
}

/// `value` as Python's `json.dumps` writes it without escaping to ASCII. `separators` follow an item and a key.
pub fn python_json(value: &serde_json::Value, separators: [&str; 2], sort_keys: bool) -> String {
    let [item_separator, key_separator] = separators.map(str::to_owned);
    let mut writer =
        Writer { text: String::new(), ensure_ascii: false, sort_keys, indent: None, item_separator, key_separator };
    writer.value(&super::value::from_json(value, &str::to_owned), 0).expect("it is JSON already");
    writer.text
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let has_own_style = self.ensure_ascii || self.sort_keys || self.indent.is_some() || self.key_separator != ": ";
        let spelled = value.downcast_object_ref::<Spelled>();
        if let Some(spelled) = spelled.filter(|_| !has_own_style || value.kind() != ValueKind::Map) {
            self.text += &spelled.json;
            return Ok(());
        }
        match value.kind() {
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.text += &value.to_string(),
            ValueKind::Number => self.text += &python_float(value.clone().try_into()?),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => self.container(value, ['[', ']'], depth)?,
            ValueKind::Map => self.container(value, ['{', '}'], depth)?,
            kind => {
                return Err(Error::new(
                    ErrorKind::InvalidOperation,
                    format!("tojson was given a value that is {kind}"),
                ));
            }
        }
        Ok(())
    }

    fn container(&mut self, container: &Value, [open, close]: [char; 2], depth: usize) -> Result<(), Error> {
        let is_map = container.kind() == ValueKind::Map;
        let mut items: Vec<Value> = container.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(open);
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text += &self.item_separator;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string());
                self.text += &self.key_separator;
                self.value(&container.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }

    fn string(&mut self, string: &str) {
        for character in serde_json::Value::from(string).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                self.text.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.text.push(character);
            }
        }
    }
}

/// Rust's debug form has the same digits and turns to an exponent at the same sizes. Python pads and signs it.
pub(super) fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
