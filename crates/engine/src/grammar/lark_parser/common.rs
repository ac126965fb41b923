//! The terminals that Lark's `%import common` offers.

pub fn pattern(name: &str) -> Option<String> {
    let (int, exponent) = ("[0-9]+", "[eE][+-]?[0-9]+");
    let decimal = format!(r"{int}\.[0-9]*|\.{int}");
    let float = format!("{int}{exponent}|(?:{decimal})(?:{exponent})?");
    let pattern = match name {
        "DIGIT" => "[0-9]",
        "HEXDIGIT" => "[0-9a-fA-F]",
        "INT" => int,
        "DECIMAL" => &decimal,
        "_EXP" => exponent,
        "FLOAT" => &float,
        "NUMBER" => &format!("{float}|{int}"),
        "SIGNED_INT" | "SIGNED_FLOAT" | "SIGNED_NUMBER" => {
            &format!("[+-]?(?:{})", pattern(name.strip_prefix("SIGNED_")?)?)
        }
        "ESCAPED_STRING" => r#""(?:[^"\\\n]|\\.)*""#,
        "LCASE_LETTER" => "[a-z]",
        "UCASE_LETTER" => "[A-Z]",
        "LETTER" => "[a-zA-Z]",
        "WORD" => "[a-zA-Z]+",
        "CNAME" => "[a-zA-Z_][a-zA-Z0-9_]*",
        "WS_INLINE" => r"[ \t]+",
        "WS" => r"[ \t\x0C\r\n]+",
        "CR" => r"\r",
        "LF" => r"\n",
        "NEWLINE" => r"(?:\r?\n)+",
        "SH_COMMENT" => "#.*",
        "CPP_COMMENT" => "//.*",
        "SQL_COMMENT" => "--.*",
        "C_COMMENT" => r"/\*(?:[^*]|\*+[^*/])*\*+/",
        _ => return None,
    };
    Some(pattern.to_owned())
}
