//! JSON Schema as Lark rules.
//!
//! `llguidance` can compile a schema itself, but it fixes the order of keys, has no escapes under a `pattern`, rounds
//! bounds to floats, and does not say where a schema fails. So a schema is read into shapes here, which are analyzed and
//! then written as rules.

mod analysis;
mod cases;
mod decimal;
mod document;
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
use crate::Result;

impl Lark {
    /// Defines the rules for the values that match `schema`, and returns the name of the first.
    pub fn json(&mut self, schema: &Value, options: &JsonOptions) -> Result<String> {
        let mut reader = Reader::new(schema, options, &mut self.budget)?;
        let root = reader.read()?;
        let inhabited = reader.analyze(root)?;
        let sets = reader.sets;
        Writer::new(self, &sets, &inhabited, options)?.write(root)
    }
}
