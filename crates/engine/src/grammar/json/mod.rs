//! JSON Schema as Lark rules.
//!
//! `llguidance` can compile a schema itself, but it fixes the order of keys, has no escapes under a `pattern`, rounds
//! bounds to floats, and does not say where a schema fails. So a schema is read into shapes here, which are analyzed and
//! then written as rules.

mod analysis;
mod arguments;
mod cases;
mod decimal;
mod document;
mod fitting;
mod formats;
mod members;
mod number;
mod number_set;
mod object;
mod options;
mod reader;
mod shape;
mod string;
mod writer;

use serde_json::Value;

pub use self::options::JsonOptions;
use self::reader::Reader;
use self::writer::Writer;
use super::lark::Lark;
use super::syntax::ArgumentSyntax;
use crate::Result;

impl Lark {
    /// Defines the rules for the values that match `schema`, and returns the name of the first.
    pub fn json(&mut self, schema: &Value, options: &JsonOptions) -> Result<String> {
        let mut reader = Reader::new(schema, options, &mut self.budget)?;
        let root = reader.read()?;
        let inhabited = reader.analyze(root)?;
        let sets = reader.sets;
        Writer::new(self, &sets, &inhabited, options, ArgumentSyntax::Json)?.write(root)
    }

    /// The same for a tool's arguments, whose schema is an object's.
    pub fn arguments(&mut self, schema: &Value, options: &JsonOptions, syntax: ArgumentSyntax) -> Result<String> {
        if syntax == ArgumentSyntax::Json {
            return self.json(schema, options);
        }
        // Gemma's template sorts keys, so its models do not write them in the schema's order.
        let any_order = options.any_order || matches!(syntax, ArgumentSyntax::Delimited { .. });
        let options = JsonOptions { any_order, ..options.clone() };
        let mut reader = Reader::new(schema, &options, &mut self.budget)?;
        let root = reader.read()?;
        let mut inhabited = reader.analyze(root)?;
        let objects = reader.fit(root, &mut inhabited, syntax)?;
        let sets = reader.sets;
        Writer::new(self, &sets, &inhabited, &options, syntax)?.write_arguments(&objects)
    }

    /// See [`Writer::write_only_argument`].
    pub fn only_argument(&mut self, key: &str, value: &str, syntax: ArgumentSyntax) -> Result<String> {
        Writer::new(self, &[], &[], &JsonOptions::default(), syntax)?.write_only_argument(key, value)
    }
}
