//! Questions as System One spells them, checked.

use std::collections::HashSet;
use std::fmt;

use rekindle_models::python_json;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{Error, QuestionType, Result};

pub const MAX_QUESTIONS: usize = 1024;
const MAX_OPTIONS: usize = 255;
const MAX_LEVELS: usize = 10;

/// One or more questions with different ids, in the order given.
#[derive(Debug, Clone)]
pub struct Questions(Vec<Question>);

#[derive(Debug, Clone)]
pub struct Question {
    pub id: String,
    pub kind: QuestionType,
    pub instructions: Option<Value>,
    /// A choice's options as listed, `false` and `true`, or a score's levels from `0`.
    pub candidates: Vec<Candidate>,
}

/// A possible answer.
#[derive(Debug, Clone)]
pub struct Candidate {
    pub name: String,
    /// A level always has one.
    pub description: Option<Value>,
}

impl Questions {
    /// Reads a JSON object from ids to questions.
    pub fn parse(json: &str) -> Result<Self> {
        let Entries(entries) = parse("questions", json)?;
        if !(1..=MAX_QUESTIONS).contains(&entries.len()) {
            let count = entries.len();
            return Err(Error::invalid("questions", format!("has {count} entries, but takes 1 to {MAX_QUESTIONS}")));
        }
        entries.into_iter().map(|(id, json)| Question::parse(id, json.get())).collect::<Result<_>>().map(Self)
    }
}

impl std::ops::Deref for Questions {
    type Target = [Question];

    fn deref(&self) -> &[Question] {
        &self.0
    }
}

impl Question {
    fn parse(id: String, json: &str) -> Result<Self> {
        let path = format!("questions.{id}");
        let Entries(fields) = parse(&path, json)?;
        const FIELDS: [&str; 3] = ["type", "instructions", "criteria"];
        if let Some((name, _)) = fields.iter().find(|(name, _)| !FIELDS.contains(&name.as_str())) {
            return Err(Error::invalid(
                path,
                format!("has the field {name:?}; it takes type, instructions and criteria"),
            ));
        }
        let [kind, instructions, criteria] = FIELDS.map(|wanted| {
            let json = fields.iter().find(|(name, _)| name == wanted).map_or("null", |(_, json)| json.get());
            (format!("{path}.{wanted}"), json)
        });

        let name: Value = parse(&kind.0, kind.1)?;
        let Some(kind) = QuestionType::ALL.into_iter().find(|kind| name == kind.name()) else {
            let why = if name == "box" { ", since images are not supported" } else { "" };
            return Err(Error::invalid(kind.0, format!("is {name}, but must be choice, noul or score{why}")));
        };
        let instructions = content(&instructions.0, instructions.1)?;
        let candidates = match kind {
            QuestionType::Noul => truth_values(&criteria.0, criteria.1)?,
            _ if criteria.1 == "null" => return Err(Error::invalid(criteria.0, "is required")),
            QuestionType::Choice => options(&criteria.0, criteria.1)?,
            QuestionType::Score => levels(&criteria.0, criteria.1)?,
        };
        if kind == QuestionType::Noul && instructions.is_none() && candidates.iter().all(|c| c.description.is_none()) {
            return Err(Error::invalid(path, "asks nothing; give it instructions or criteria"));
        }
        Ok(Self { id, kind, instructions, candidates })
    }

    /// Where it stands in a request.
    pub(crate) fn path(&self) -> String {
        format!("questions.{}", self.id)
    }

    pub(crate) fn instructions_text(&self, style: JsonStyle) -> String {
        self.instructions.as_ref().map_or_else(|| "Choose the best matching option.".into(), |text| style.text(text))
    }

    /// The orders in which a model is shown the candidates. If `sorted`, or with `rotations`, they do not depend on the
    /// order in which a choice lists its options. A scale cannot be rotated, so it is reversed.
    pub(crate) fn orders(&self, sorted: bool, rotations: bool) -> Vec<Vec<usize>> {
        let mut first = Vec::from_iter(0..self.candidates.len());
        if self.kind == QuestionType::Choice && (sorted || rotations) {
            first.sort_by_key(|&index| &self.candidates[index].name);
        }
        match self.kind {
            _ if !rotations => vec![first],
            QuestionType::Choice => (0..first.len()).map(|shift| [&first[shift..], &first[..shift]].concat()).collect(),
            _ => vec![first.clone(), first.into_iter().rev().collect()],
        }
    }
}

fn options(path: &str, json: &str) -> Result<Vec<Candidate>> {
    let Entries(entries) = parse(path, json)?;
    if !(1..=MAX_OPTIONS).contains(&entries.len()) {
        return Err(Error::invalid(path, format!("has {} options, but takes 1 to {MAX_OPTIONS}", entries.len())));
    }
    let option = |(name, json): (String, &RawValue)| {
        if name.trim().is_empty() {
            return Err(Error::invalid(path, "has an option without a name"));
        }
        Ok(Candidate { description: content(&format!("{path}.{name}"), json.get())?, name })
    };
    entries.into_iter().map(option).collect()
}

fn truth_values(path: &str, json: &str) -> Result<Vec<Candidate>> {
    let mut candidates = ["false", "true"].map(|name| Candidate { name: name.into(), description: None });
    for (name, json) in parse::<Option<Entries>>(path, json)?.into_iter().flat_map(|entries| entries.0) {
        let Some(candidate) = candidates.iter_mut().find(|candidate| candidate.name == name) else {
            return Err(Error::invalid(path, format!("has the key {name:?}; it takes only \"true\" and \"false\"")));
        };
        candidate.description = content(&format!("{path}.{name}"), json.get())?;
    }
    Ok(candidates.into())
}

fn levels(path: &str, json: &str) -> Result<Vec<Candidate>> {
    let levels: Vec<&RawValue> = parse(path, json)?;
    if !(1..=MAX_LEVELS).contains(&levels.len()) {
        return Err(Error::invalid(path, format!("has {} levels, but takes 1 to {MAX_LEVELS}", levels.len())));
    }
    let level = |(index, json): (usize, &RawValue)| {
        let path = format!("{path}[{index}]");
        let description = content(&path, json.get())?.ok_or_else(|| Error::invalid(path, "is empty"))?;
        Ok(Candidate { name: index.to_string(), description: Some(description) })
    };
    levels.into_iter().enumerate().map(level).collect()
}

fn content(path: &str, json: &str) -> Result<Option<Value>> {
    let value = parse(path, json)?;
    Ok(has_content(path, &value)?.then_some(value))
}

/// Content is a string, an object or an array. Null and a blank string stand for none.
pub(crate) fn has_content(path: &str, value: &Value) -> Result<bool> {
    match value {
        Value::Null => Ok(false),
        Value::String(text) => Ok(!text.trim().is_empty()),
        Value::Array(_) | Value::Object(_) => Ok(true),
        other => Err(Error::invalid(path, format!("is {other}, but must be a string, an object or an array"))),
    }
}

/// How a model is shown content that is not a string.
#[derive(Clone, Copy)]
pub(crate) enum JsonStyle {
    Spaced,
    /// Without spaces, and with sorted keys.
    Canonical,
}

impl JsonStyle {
    pub fn text(self, content: &Value) -> String {
        match (content, self) {
            (Value::String(text), _) => text.clone(),
            (_, Self::Spaced) => python_json(content, [", ", ": "], false),
            (_, Self::Canonical) => python_json(content, [",", ":"], true),
        }
    }
}

fn parse<'a, T: Deserialize<'a>>(path: &str, json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        // The position counts from the start of this field, which would mislead.
        let message = error.to_string();
        let reason = message.rsplit_once(" at line ").map_or(message.as_str(), |(reason, _)| reason);
        Error::invalid(path, format!("is wrong: {reason}"))
    })
}

/// An object's fields in order. A map would silently keep the last of two with one name.
struct Entries<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some((name, value)) = fields.next_entry::<String, _>()? {
            if !seen.insert(name.clone()) {
                return Err(de::Error::custom(format!("it has {name:?} twice")));
            }
            self.0.push((name, value));
        }
        Ok(self)
    }
}
