//! `GET /`: the web page, whose files are inside the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Scripts come only from these files and call only this server, and no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const STYLE: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! page_file {
    ($name:literal, $kind:expr) => {
        (concat!("/page/", $name), $kind, include_str!(concat!("../../page/", $name)))
    };
}

/// Each file's path, content type and text.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    page_file!("icon.svg", "image/svg+xml"),
    page_file!("controls.css", STYLE),
    page_file!("conversation.css", STYLE),
    page_file!("layout.css", STYLE),
    page_file!("api.js", SCRIPT),
    page_file!("attachments.js", SCRIPT),
    page_file!("context-row.js", SCRIPT),
    page_file!("contexts.js", SCRIPT),
    page_file!("conversation.js", SCRIPT),
    page_file!("decide.js", SCRIPT),
    page_file!("dom.js", SCRIPT),
    page_file!("extract.js", SCRIPT),
    page_file!("files.js", SCRIPT),
    page_file!("format.js", SCRIPT),
    page_file!("imports.js", SCRIPT),
    page_file!("inline.js", SCRIPT),
    page_file!("keep.js", SCRIPT),
    page_file!("main.js", SCRIPT),
    page_file!("markdown.js", SCRIPT),
    page_file!("questions.js", SCRIPT),
    page_file!("reply.js", SCRIPT),
    page_file!("sample.js", SCRIPT),
    page_file!("skip-rules.js", SCRIPT),
    page_file!("source.js", SCRIPT),
    page_file!("tabs.js", SCRIPT),
    page_file!("tiers.js", SCRIPT),
    page_file!("turn.js", SCRIPT),
];

pub fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, &(path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // After an upgrade, a browser must not mix old modules with new ones.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}
