//! A web page's text.

use std::sync::LazyLock;

use encoding_rs::Encoding;
use htmd::HtmlToMarkdown;
use htmd::element_handler::{Element, Handlers};
use htmd::options::Options;
use regex::bytes::Regex;

use super::convert::damaged;
use crate::Unreadable;

/// A reader of the page sees no text of these.
const UNSEEN: [&str; 10] =
    ["script", "style", "template", "noscript", "svg", "img", "iframe", "object", "canvas", "xml"];
/// Their addresses and marks would cost tokens, and answer nothing.
const UNWRAPPED: [&str; 5] = ["a", "b", "strong", "i", "em"];

pub(super) fn to_markdown(html: &str) -> Result<String, Unreadable> {
    let unwrap =
        |handlers: &dyn Handlers, element: &Element| Some(handlers.walk_children(element.node, element.context));
    let options = Options { bare_pre_as_code_block: true, ..Options::default() };
    let converter = HtmlToMarkdown::builder().options(options).skip_tags(UNSEEN.into());
    converter.add_handler(UNWRAPPED.into(), unwrap).build().convert(html).map_err(damaged)
}

/// The `charset` of a `meta` element. Word's pages are in windows-1252, and say so there.
pub(super) fn declared_encoding(html: &[u8]) -> Option<&'static Encoding> {
    static CHARSET: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?i-u)<meta[^>]*charset\s*=\s*["']?([\w:.-]+)"#).expect("the pattern is valid"));
    Encoding::for_label_no_replacement(&CHARSET.captures(html)?[1]).map(Encoding::output_encoding)
}
