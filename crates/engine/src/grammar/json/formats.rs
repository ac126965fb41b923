//! The values of `format` that are enforced. Any other is an annotation, as JSON Schema allows.

/// A pattern for the whole string.
pub fn pattern(format: &str) -> Option<String> {
    Some(match format {
        "date" => date(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{}[Tt]{TIME}", date()),
        "duration" => duration(),
        "email" => email(),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uri" => uri(),
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        _ => return None,
    })
}

const HEX: &str = "[0-9a-fA-F]";
const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
/// RFC 3339, with leap seconds in UTC only.
const TIME: &str = r"(([01]\d|2[0-3])(:[0-5]\d){2}(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)|23:59:60(\.\d+)?[Zz])";

/// RFC 3339, without the year 0, which few libraries read.
fn date() -> String {
    let year = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])";
    let day = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    let multiple_of_four = "(0[48]|[2468][048]|[13579][26])";
    format!(r"({year}-{day}|(\d\d{multiple_of_four}|{multiple_of_four}00)-02-29)")
}

/// ISO 8601, where any unit may be left out, as in `PT1H30S`.
fn duration() -> String {
    let time = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)";
    format!(r"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({time})?|{time}|\d+W)")
}

/// RFC 5321's mailbox, without quoted local parts.
fn email() -> String {
    let atom = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
    let label = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*";
    format!(r"{atom}(\.{atom})*@({label}(\.{label})*|\[{}\])", ipv4())
}

fn ipv4() -> String {
    let octet = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    format!(r"{octet}(\.{octet}){{3}}")
}

/// RFC 4291: eight groups, of which `::` stands for at least one, and an IPv4 address for the last two.
fn ipv6() -> String {
    let (group, ipv4) = (format!("{HEX}{{1,4}}"), ipv4());
    let mut forms = vec![format!("({group}:){{6}}({group}:{group}|{ipv4})")];
    for before in 0..=7 {
        let head = vec![group.as_str(); before].join(":");
        let tail = match 7 - before {
            0 => String::new(),
            1 => format!("({group})?"),
            after => format!("({group}(:{group}){{0,{}}}|({group}:){{0,{}}}{ipv4})?", after - 1, after - 2),
        };
        forms.push(format!("{head}::{tail}"));
    }
    format!("({})", forms.join("|"))
}

/// RFC 3986.
fn uri() -> String {
    let character = |more: &str| format!("([a-zA-Z0-9._~!$&'()*+,;={more}-]|%{HEX}{{2}})");
    let (user, host, segment) = (character(":"), character(""), character(":@"));
    let (path, query) = (character(":@/"), character(":@/?"));
    let authority = format!(r"({user}*@)?(\[{}\]|{host}*)(:\d*)?", ipv6());
    format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:(//{authority}(/{path}*)?|/?({segment}{path}*)?)(\?{query}*)?(#{query}*)?")
}
