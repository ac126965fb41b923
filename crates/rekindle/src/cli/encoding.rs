//! `--encoding`, which says how the bytes of a text or a table become characters.

use std::io::Read;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

#[derive(clap::Args, Clone, Copy)]
pub struct EncodingArgs {
    /// The encoding of a text or table that is not Unicode, such as windows-1252; a byte-order mark overrides it
    #[arg(long, value_name = "LABEL", default_value = "utf-8", value_parser = by_label)]
    encoding: &'static Encoding,
}

fn by_label(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("give a label of the WHATWG Encoding Standard, such as windows-1252, iso-8859-2, shift_jis or gbk")
}

impl EncodingArgs {
    pub fn get(self) -> &'static Encoding {
        self.encoding
    }

    /// `source` in UTF-8, without a byte-order mark. Each piece of it still has to pass [`checked`](Self::checked).
    pub fn transcode<R: Read + Send>(self, source: R) -> impl Read + Send {
        let is_utf8 = self.encoding == UTF_8;
        DecodeReaderBytesBuilder::new()
            .encoding((!is_utf8).then_some(self.encoding))
            .utf8_passthru(is_utf8)
            .bom_override(true)
            .strip_bom(true)
            .build(source)
    }

    /// The text of transcoded bytes, or why they are none.
    pub fn checked(self, bytes: &[u8]) -> Result<&str, String> {
        // UTF-8 passes through as it is. From any other encoding, malformed bytes arrive as U+FFFD.
        let is_intact = |text: &&str| self.encoding == UTF_8 || !text.contains(char::REPLACEMENT_CHARACTER);
        str::from_utf8(bytes).ok().filter(is_intact).ok_or_else(|| self.mismatch())
    }

    pub fn mismatch(self) -> String {
        format!("it is not {} text; {}", self.encoding.name(), self.way_out())
    }

    pub fn way_out(self) -> &'static str {
        if self.encoding == UTF_8 {
            "name its encoding, as in --encoding windows-1252"
        } else {
            "give another --encoding"
        }
    }
}
