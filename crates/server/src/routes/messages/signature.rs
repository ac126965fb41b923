//! The signature of a thinking block. Nothing is verified with it, but clients discard a block whose signature is empty.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

const PREFIX: &str = "rekindle:";

/// `omitted_thinking` is the text that the block does not show, and that the next turn's prompt will need.
pub fn encode(omitted_thinking: &str) -> String {
    BASE64_STANDARD.encode([PREFIX, omitted_thinking].concat())
}

/// `None` for the signature of another server.
pub fn omitted_thinking(signature: &str) -> Option<String> {
    let decoded = String::from_utf8(BASE64_STANDARD.decode(signature).ok()?).ok()?;
    decoded.strip_prefix(PREFIX).map(str::to_owned)
}
