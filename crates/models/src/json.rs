//! A checkpoint's JSON files, read so that a bad value is reported by its name.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// A file's text, without the byte-order mark that an editor may have added.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|cause| Error::read(path, cause))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Error::damaged(path, "it is not UTF-8 text")),
    }
}

/// Python writes a bare `Infinity`, which is no JSON. It becomes the object that transformers 5 writes for it.
fn tag_infinities(text: &str) -> String {
    let (mut tagged, mut rest) = (String::new(), text);
    let (mut in_string, mut is_escaped) = (false, false);
    while let Some(character) = rest.chars().next() {
        if let Some(word) = ["Infinity", "-Infinity"].into_iter().find(|word| !in_string && rest.starts_with(word)) {
            tagged += &format!(r#"{{"__float__": "{word}"}}"#);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= character == '"' && !is_escaped;
        is_escaped = in_string && character == '\\' && !is_escaped;
        tagged.push(character);
        rest = &rest[character.len_utf8()..];
    }
    tagged
}

/// A JSON object and the file that it came from. The default stands for a file that is absent.
#[derive(Debug, Clone, Default)]
pub(crate) struct Settings {
    path: PathBuf,
    fields: Map<String, Value>,
}

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let fields = serde_json::from_str(&text).or_else(|_| serde_json::from_str(&tag_infinities(&text)));
        let fields = fields.map_err(|problem| Error::damaged(path, problem))?;
        Ok(Self { path: path.to_owned(), fields })
    }

    pub fn read_optional(path: Option<PathBuf>) -> Result<Self> {
        path.map_or_else(|| Ok(Self::default()), |path| Self::read(&path))
    }

    pub fn new(path: &Path, fields: Map<String, Value>) -> Self {
        Self { path: path.to_owned(), fields }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A copy in which these `fields` take the place of its own.
    pub fn with(&self, fields: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self::new(&self.path, self.fields.clone().into_iter().chain(fields).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.fields.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// Whether the key is there, even as null.
    pub fn mentions(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    /// The value under `key`. Null counts as absent.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.value(key).map(T::deserialize).transpose().map_err(|problem| self.damaged(format!("{key}: {problem}")))
    }

    pub fn require<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.damaged(format!("{key} is missing")))
    }

    /// A whole number from 1 to `most`, which is required unless it has a `default`.
    pub fn size(&self, key: &str, default: Option<usize>, most: usize) -> Result<usize> {
        match self.get(key)?.or(default) {
            Some(size) if (1..=most).contains(&size) => Ok(size),
            Some(size) => Err(self.damaged(format!("{key} is {size}, and must be from 1 to {most}"))),
            None => Err(self.damaged(format!("{key} is missing"))),
        }
    }

    /// A number that is above zero, and finite as an f32.
    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        match self.get::<f32>(key)? {
            Some(x) if !(x > 0.0 && x.is_finite()) => Err(self.damaged(format!("{key} is {x}, not a positive number"))),
            number => Ok(number),
        }
    }

    /// The object under `key`, unless it is absent or empty.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let fields = self.get::<Map<_, _>>(key)?.filter(|fields| !fields.is_empty());
        Ok(fields.map(|fields| Self { path: self.path.clone(), fields }))
    }

    pub fn damaged(&self, problem: String) -> Error {
        Error::damaged(&self.path, problem)
    }

    /// Refuses the value under `key`, by name.
    pub fn unsupported(&self, key: &str, instead: &'static str) -> Error {
        let what = match self.value(key) {
            Some(value) if !value.is_object() && !value.is_array() => format!("{key} = {value}"),
            _ => key.to_owned(),
        };
        Error::Unsupported { what: format!("{what} in {}", self.path.display()), instead }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_bare_infinities_are_tagged() {
        let text = r#"{"a": [-Infinity, Infinity], "é\" Infinity\\": Infinity}"#;
        let expected = serde_json::json!({
            "a": [{"__float__": "-Infinity"}, {"__float__": "Infinity"}],
            "é\" Infinity\\": {"__float__": "Infinity"},
        });
        assert_eq!(serde_json::from_str::<serde_json::Value>(&super::tag_infinities(text)).unwrap(), expected);
    }
}
