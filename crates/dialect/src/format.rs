//! The formats in which model families write tool calls. Each is a row that the parser, the grammar and the writer of
//! earlier calls all follow.

/// Stands in a format for an id that the model makes up.
pub const MODEL_ID: char = '\0';
/// Mistral's templates insist on it.
pub const MODEL_ID_LENGTH: usize = 9;

/// How a call's arguments are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Json,
    /// `<parameter=KEY>`, the value on lines of its own, and `</parameter>`. Strings have no quotes.
    Tags,
    /// Python's keyword arguments.
    Python,
    /// Like JSON with bare keys, and with raw strings between two of this marker.
    Delimited(&'static str),
}

/// A block of calls is `open`, `before_calls`, the calls, and `after_calls`. A call is `before_name`, the tool's name,
/// `after_name`, the arguments, and `after_arguments`. The grammar insists on the blank space here; the parser does not.
#[derive(Debug, PartialEq, Eq)]
pub struct CallFormat {
    /// Empty if calls stand only at the start of a reply.
    pub open: &'static str,
    /// What some of the family's models write in its place, in ordinary tokens.
    pub other_open: Option<&'static str>,
    pub before_calls: &'static str,
    pub before_name: &'static str,
    pub after_name: &'static str,
    pub syntax: Syntax,
    pub after_arguments: &'static str,
    /// Between the calls of a block. Without one, each call has a block of its own.
    pub separator: Option<&'static str>,
    pub after_calls: &'static [&'static str],
    pub between_blocks: &'static str,
    /// Those of the above that may be tokens of their own.
    pub markers: &'static [&'static str],
}

/// Qwen2.5, Qwen3, Granite 4, SmolLM3 and Hermes. The tool prompt asks for it too.
pub const HERMES: CallFormat = CallFormat {
    open: "<tool_call>",
    other_open: None,
    before_calls: "\n",
    before_name: r#"{"name": ""#,
    after_name: r#"", "arguments": "#,
    syntax: Syntax::Json,
    after_arguments: "}",
    separator: None,
    after_calls: &["\n", "</tool_call>"],
    between_blocks: "\n",
    markers: &["<tool_call>", "</tool_call>"],
};

/// Qwen3-Coder, Qwen3.5 and Nemotron 3.
pub const QWEN_TAGS: CallFormat = CallFormat {
    before_name: "<function=",
    after_name: ">\n",
    syntax: Syntax::Tags,
    after_arguments: "</function>",
    ..HERMES
};

pub const LLAMA: CallFormat = CallFormat {
    open: "",
    before_calls: "",
    after_name: r#"", "parameters": "#,
    separator: Some("; "),
    after_calls: &[],
    markers: &[],
    ..HERMES
};

pub const GRANITE_3: CallFormat = CallFormat {
    open: "<|tool_call|>",
    // Granite 3.1
    other_open: Some("<tool_call>"),
    before_calls: "[",
    separator: Some(", "),
    after_calls: &["]"],
    markers: &["<|tool_call|>"],
    ..HERMES
};

pub const NEMOTRON_2: CallFormat = CallFormat {
    open: "<TOOLCALL>",
    other_open: None,
    after_calls: &["]", "</TOOLCALL>"],
    markers: &["<TOOLCALL>", "</TOOLCALL>"],
    ..GRANITE_3
};

/// Mistral 7B v0.3 and Nemo.
pub const MISTRAL_LIST: CallFormat = CallFormat {
    open: "[TOOL_CALLS]",
    other_open: None,
    after_arguments: ", \"id\": \"\0\"}",
    markers: &["[TOOL_CALLS]"],
    ..GRANITE_3
};

/// Ministral 3 and Devstral.
pub const MISTRAL: CallFormat = CallFormat {
    open: "[TOOL_CALLS]",
    other_open: None,
    before_calls: "",
    before_name: "",
    after_name: "[ARGS]",
    syntax: Syntax::Json,
    after_arguments: "",
    separator: None,
    after_calls: &[],
    between_blocks: "",
    markers: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
};

/// Mistral Small 3.2.
pub const MISTRAL_WITH_ID: CallFormat = CallFormat { after_name: "[CALL_ID]\0[ARGS]", ..MISTRAL };

pub const GEMMA_4: CallFormat = CallFormat {
    open: "<|tool_call>",
    before_name: "call:",
    after_name: "",
    syntax: Syntax::Delimited("<|\"|>"),
    after_calls: &["<tool_call|>"],
    markers: &["<|tool_call>", "<tool_call|>", "<|\"|>"],
    ..MISTRAL
};

pub const LFM2: CallFormat = CallFormat {
    open: "<|tool_call_start|>",
    other_open: None,
    before_calls: "[",
    before_name: "",
    after_name: "(",
    syntax: Syntax::Python,
    after_arguments: ")",
    separator: Some(", "),
    after_calls: &["]", "<|tool_call_end|>"],
    between_blocks: "",
    markers: &["<|tool_call_start|>", "<|tool_call_end|>"],
};

/// gpt-oss, as its template writes a call. A reply's calls are messages, whose headers the reasoning parser reads.
pub const HARMONY: CallFormat = CallFormat {
    open: "<|start|>assistant",
    before_name: " to=functions.",
    after_name: "<|channel|>commentary json<|message|>",
    markers: &[],
    ..MISTRAL
};

/// A format comes before any whose calls are a part of its own.
pub(crate) const ALL: [&CallFormat; 11] = [
    &HERMES,
    &QWEN_TAGS,
    &GRANITE_3,
    &NEMOTRON_2,
    &MISTRAL_LIST,
    &MISTRAL_WITH_ID,
    &MISTRAL,
    &GEMMA_4,
    &LFM2,
    &HARMONY,
    &LLAMA,
];

impl CallFormat {
    /// Whether a call is a JSON object that has the tool's name.
    pub(crate) fn is_json_object(&self) -> bool {
        self.before_name.starts_with('{')
    }

    pub(crate) fn has_model_ids(&self) -> bool {
        self.after_name.contains(MODEL_ID) || self.after_arguments.contains(MODEL_ID)
    }
}
