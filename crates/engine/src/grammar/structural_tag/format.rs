//! A structural tag as vLLM takes it. A type or a field that is not here is refused by its name.

use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct StructuralTag {
    #[serde(rename = "type")]
    _type: Option<String>,
    pub format: Option<Format>,
    /// The older form, which stands for `triggered_tags` of JSON.
    pub structures: Option<Vec<Structure>>,
    pub triggers: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Structure {
    pub begin: String,
    pub schema: Option<Value>,
    pub end: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields, expecting = "a format object")]
pub enum Format {
    ConstString {
        value: String,
    },
    JsonSchema(Json),
    AnyText(AnyText),
    Grammar {
        grammar: String,
        /// The source itself shows which it is.
        #[serde(rename = "syntax")]
        _syntax: Option<String>,
    },
    Regex {
        pattern: String,
    },
    Token {
        token: Token,
    },
    Sequence {
        elements: Vec<Format>,
    },
    Or {
        elements: Vec<Format>,
    },
    Optional {
        content: Box<Format>,
    },
    Plus {
        content: Box<Format>,
    },
    Star {
        content: Box<Format>,
    },
    /// A `max` of -1 is no limit.
    Repeat {
        min: u64,
        max: i64,
        content: Box<Format>,
    },
    Tag(Tag),
    TriggeredTags(TriggeredTags),
    TagsWithSeparator(SeparatedTags),
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Json {
    pub json_schema: Value,
    pub style: Option<String>,
    #[serde(default)]
    pub any_order: bool,
    pub max_whitespace_cnt: Option<u32>,
    #[serde(default)]
    pub excludes: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AnyText {
    #[serde(default)]
    pub excludes: Vec<String>,
    pub max_chars: Option<u64>,
    pub max_tokens: Option<u64>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token must be an id or a spelling")]
pub enum Token {
    Id(u32),
    Spelling(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a tag object")]
pub struct Tag {
    #[serde(rename = "type")]
    _type: Option<String>,
    pub begin: Delimiter,
    pub content: Box<Format>,
    pub end: Delimiter,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a tag's begin and end must each be a string, a list of strings or a token")]
pub enum Delimiter {
    Text(String),
    AnyOf(Vec<String>),
    Token { token: Token },
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TriggeredTags {
    pub triggers: Vec<String>,
    pub tags: Vec<Tag>,
    #[serde(default)]
    pub at_least_one: bool,
    #[serde(default)]
    pub stop_after_first: bool,
    #[serde(default)]
    pub excludes: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SeparatedTags {
    pub tags: Vec<Tag>,
    pub separator: String,
    #[serde(default)]
    pub at_least_one: bool,
    #[serde(default)]
    pub stop_after_first: bool,
}

impl Delimiter {
    pub fn texts(&self) -> &[String] {
        match self {
            Self::Text(text) => std::slice::from_ref(text),
            Self::AnyOf(texts) => texts,
            Self::Token { .. } => &[],
        }
    }
}

impl From<Structure> for Tag {
    fn from(Structure { begin, schema, end }: Structure) -> Self {
        let json = Json { json_schema: schema.unwrap_or(Value::Bool(true)), ..Json::default() };
        let content = Box::new(Format::JsonSchema(json));
        Self { _type: None, begin: Delimiter::Text(begin), content, end: Delimiter::Text(end) }
    }
}
