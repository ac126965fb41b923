//! The calls that a reply may make, and how one of them starts.

use std::sync::Arc;

use serde_json::Value;

use super::head::{self, Miss};
use crate::arguments::{self, Reader};
use crate::format::CallFormat;
use crate::markers::Markers;

/// The calls that a reply may make.
pub struct Callable {
    pub format: &'static CallFormat,
    pub markers: Markers,
    /// Each tool's name, and the schema of its parameters.
    pub tools: Vec<(String, Arc<Value>)>,
    /// Without this, calls after the first are dropped.
    pub parallel: bool,
    /// A grammar guarantees that a call that begins is valid.
    pub enforced: bool,
    /// A tool is strict, so a call counts only in a form that the grammar checks.
    pub has_strict_tool: bool,
    /// A call may also stand at the start of the answer without the marker that opens its block.
    pub unmarked: bool,
    /// The format's, if it counts in this reply.
    pub other_open: Option<&'static str>,
}

/// A call up to its arguments, which start `rest`.
pub(super) struct Head<'t> {
    pub name: &'t str,
    /// The one that the model wrote, or else empty.
    pub id: &'t str,
    pub reader: Reader,
    pub rest: &'t str,
}

impl Callable {
    pub(super) fn schema(&self, name: &str) -> Option<&Arc<Value>> {
        self.tools.iter().find(|tool| tool.0 == name).map(|(_, schema)| schema)
    }

    /// The call to an offered tool with which `text` starts. It `is_first` in its block, or follows a separator.
    pub(super) fn read_head<'t>(&self, text: &'t str, is_first: bool) -> Result<Head<'t>, Miss> {
        let CallFormat { before_calls, before_name, after_name, syntax, .. } = *self.format;
        let after = |literal, text| head::after(&self.markers.encode(literal), text);
        let (text, _) = after(if is_first { before_calls } else { "" }, text)?;
        let (name, rest) = head::name(after(before_name, text)?.0)?;
        let schema = self.schema(name).ok_or(Miss::Differs)?;
        let (rest, id) = after(after_name, rest)?;
        // The grammar takes a call without tags for prose if it has blank space inside one of these strings.
        let is_unspaced = |string: &str| text[..text.len() - rest.len()].contains(&format!("\"{string}\""));
        if self.has_strict_tool && self.unmarked && !(is_unspaced("name") && is_unspaced(name)) {
            return Err(Miss::Differs);
        }
        let quoted = rest.trim_ascii_start().strip_prefix('"').filter(|_| self.format.is_json_object());
        if let Some(rest) = quoted {
            let is_object = rest.chars().next().ok_or(Miss::NeedsMore)? == '{';
            return is_object.then_some(Head { name, id, reader: Reader::Quoted, rest }).ok_or(Miss::Differs);
        }
        let has_arguments = arguments::begin(syntax, rest).ok_or(Miss::NeedsMore)?;
        has_arguments
            .then(|| Head { name, id, reader: Reader::new(syntax, schema, &self.markers, self.enforced), rest })
            .ok_or(Miss::Differs)
    }
}
