//! The dialect of Jinja that transformers gives chat templates.

use std::error::Error as _;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use crate::tokenizer::Marks;

/// The cause of an error that `raise_exception` made.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", super::tojson::tojson);
    environment.add_filter("string", python_string);
    // Templates ask this of `tools`, which is none where there are no tools.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |reason: String| -> Result<Value, Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Refusal(reason)))
    });
    environment.add_function("strftime_now", |format: &str| strftime(format, &jiff::ZonedDateTime::now()));
    Ok(environment)
}

/// Templates write the arguments of earlier calls with `string`, which in Python gives `1e-07` for a small float.
fn python_string(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_number() && !value.is_integer() {
        return Ok(super::tojson::python_float(value.clone().try_into()?).into());
    }
    minijinja::filters::string(state, value)
}

/// A `strftime_now` for which it is always 1 January 2026, which is later than the knowledge cutoffs that templates print
/// beside it. Stored contexts start with this date, so changing it has them read again.
pub(super) fn fixed_clock() -> (&'static str, Value) {
    let now = |format: &str| {
        let day = jiff::civil::date(2026, 1, 1).to_zoned_datetime(jiff::tz::TimeZone::UTC);
        strftime(format, &day.expect("every day exists in UTC"))
    };
    ("strftime_now", Value::from_function(now))
}

fn strftime(format: &str, time: &jiff::ZonedDateTime) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, time).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

/// Rewrites what only Python's Jinja understands. It reads every line ending as `\n`, and transformers adds the
/// `generation` block, which marks text for training and renders as its body.
pub(super) fn portable(source: &str) -> String {
    let source = source.replace("\r\n", "\n");
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// The reason that the template gave, if it raised the error itself.
pub(super) fn refusal(error: &Error) -> Option<&str> {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.find_map(|cause| cause.downcast_ref::<Refusal>()).map(|refusal| refusal.0.as_str())
}

pub(super) fn describe(error: &Error, marks: &Marks) -> String {
    let what = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    let place = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    one_line(&format!("{what}{place}"), marks)
}

pub(super) fn one_line(message: &str, marks: &Marks) -> String {
    marks.remove(message).split_whitespace().collect::<Vec<_>>().join(" ")
}
