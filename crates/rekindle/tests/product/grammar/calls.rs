//! Prints arguments as each family's chat template does, and asks a grammar whether it takes them.

use rekindle_engine::{ArgumentSyntax, Device, Engine, FinishReason, Grammar, GrammarBuilder, Request, Result};
use serde_json::Value;

use crate::support::{complete, engine, fixture, on, request, tokens};

/// The fixture's `<|im_start|>` plays the part of Gemma's `<|"|>`.
pub const QUOTE: &str = "<|im_start|>";
pub const DELIMITED: ArgumentSyntax = ArgumentSyntax::Delimited { quote: 497 };
pub const SYNTAXES: [ArgumentSyntax; 4] =
    [ArgumentSyntax::Json, ArgumentSyntax::Python, DELIMITED, ArgumentSyntax::Tags];

pub fn print(arguments: &Value, syntax: ArgumentSyntax) -> String {
    let members = arguments.as_object().unwrap().iter();
    match syntax {
        ArgumentSyntax::Json => json(arguments),
        ArgumentSyntax::Python => join(members.map(|(key, value)| format!("{key}={}", python(value))), ", "),
        ArgumentSyntax::Delimited { .. } => delimited(arguments),
        ArgumentSyntax::Tags => {
            members.map(|(key, value)| format!("<parameter={key}>\n{}\n</parameter>\n", raw(value))).collect()
        }
    }
}

fn join(parts: impl Iterator<Item = String>, separator: &str) -> String {
    parts.collect::<Vec<_>>().join(separator)
}

/// Jinja's `tojson`.
fn json(value: &Value) -> String {
    let member = |(key, value): (&String, &Value)| format!("{}: {}", Value::from(key.as_str()), json(value));
    match value {
        Value::Array(items) => format!("[{}]", join(items.iter().map(json), ", ")),
        Value::Object(members) => format!("{{{}}}", join(members.iter().map(member), ", ")),
        _ => value.to_string(),
    }
}

fn python(value: &Value) -> String {
    match value {
        Value::String(text) => format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'")),
        Value::Array(items) => format!("[{}]", join(items.iter().map(python), ", ")),
        _ => raw(value),
    }
}

fn raw(value: &Value) -> String {
    match value {
        Value::Null => "None".to_owned(),
        Value::Bool(value) => if *value { "True" } else { "False" }.to_owned(),
        Value::String(text) => text.clone(),
        _ => json(value),
    }
}

fn delimited(value: &Value) -> String {
    match value {
        Value::Null => "None".to_owned(),
        Value::String(text) => format!("{QUOTE}{text}{QUOTE}"),
        Value::Array(items) => format!("[{}]", join(items.iter().map(delimited), ",")),
        Value::Object(members) => {
            let mut members = Vec::from_iter(members);
            members.sort_by_key(|&(key, _)| key);
            format!("{{{}}}", join(members.iter().map(|(key, value)| format!("{key}:{}", delimited(value))), ","))
        }
        _ => value.to_string(),
    }
}

pub fn qwen3() -> Engine {
    engine(&fixture("qwen3"), &on(Device::Cpu))
}

/// The grammar of some arguments and of the text that ends a call after them.
pub struct Call<'a> {
    engine: &'a Engine,
    grammar: Grammar,
    end: &'static str,
}

impl<'a> Call<'a> {
    pub fn new(
        engine: &'a Engine,
        syntax: ArgumentSyntax,
        arguments: impl FnOnce(&mut GrammarBuilder) -> Result<String>,
    ) -> Result<Self> {
        let mut builder = GrammarBuilder::new(engine.model());
        let arguments = arguments(&mut builder)?;
        let end = if syntax == ArgumentSyntax::Tags { "</function>" } else { ")]" };
        // No string can take the last token for more of its text.
        Ok(Self { engine, grammar: builder.compile(&format!("{arguments} {end:?} <[497]> \".\""))?, end })
    }

    fn after(&self, text: &str) -> Option<Grammar> {
        let tokens = self.engine.model().tokenizer.encode_raw(text, false).unwrap();
        self.grammar.clone().after_prefill(&tokens, "").unwrap()
    }

    pub fn accepts(&self, arguments: &str) -> bool {
        self.after(&format!("{arguments}{}{QUOTE}.", self.end)).is_some()
    }

    /// The rest of the arguments that a random model writes after `start`, which must be short.
    pub fn sample(&self, start: &str, seed: u64) -> String {
        let grammar = Some(self.after(start).unwrap());
        let reply = complete(
            self.engine,
            &Request { grammar, ignore_eos: false, ..request(tokens(seed, 4), 400, 2 * seed + 1) },
        );
        assert_eq!(reply.finish.reason, FinishReason::Stop);
        let ids: Vec<u32> = reply.tokens.iter().map(|token| token.id).collect();
        self.engine.model().tokenizer.decode(&ids, true).rsplit_once(self.end).unwrap().0.to_owned()
    }
}
