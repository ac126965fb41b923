//! Who may call the server: the API key, and the checks that keep other sites' pages out.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use crate::Config;
use crate::error::{ApiError, Result};
use crate::request_log::CONTEXT_HEADER;

/// Joins the routes that need no key with those that do, and puts all of them behind the checks for browsers.
pub fn guard(open: Router, mut guarded: Router, config: &Config, on_loopback: bool) -> Router {
    if let Some(key) = &config.api_key {
        guarded = guarded.layer(middleware::from_fn_with_state(blake3::hash(key.as_bytes()), require_key));
    }
    let sites = Arc::new(Sites {
        origins: config.allowed_origins.clone(),
        hosts: (on_loopback && config.api_key.is_none()).then(|| config.allowed_hosts.clone()),
    });
    let mut router = open.merge(guarded);
    if !sites.origins.is_empty() {
        router = router.layer(cors(sites.clone()));
    }
    router.layer(middleware::from_fn_with_state(sites, refuse_other_sites))
}

/// Hashes are compared, so that the time taken tells nothing of the key's length either.
async fn require_key(State(key): State<blake3::Hash>, request: Request, next: Next) -> Result<Response> {
    let bearer_token = text(request.headers(), header::AUTHORIZATION)
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| token);
    let is_key = |offered: &str| blake3::hash(offered.trim().as_bytes()).as_bytes().ct_eq(key.as_bytes()).into();
    // Anthropic's clients may send both headers, with a placeholder in one.
    if bearer_token.is_some_and(is_key) || text(request.headers(), "x-api-key").is_some_and(is_key) {
        return Ok(next.run(request).await);
    }
    let message =
        "the API key is missing or wrong; send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

struct Sites {
    origins: Vec<String>,
    /// The names allowed besides local ones, if the server's only protection is that it is on loopback.
    hosts: Option<Vec<String>>,
}

impl Sites {
    fn allows_origin(&self, origin: &[u8]) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin))
    }

    /// A page can point its own name at 127.0.0.1, and then counts as the same origin. It cannot do that with an
    /// address, or with a name that public DNS does not serve.
    fn allows_host(&self, host: &str) -> bool {
        let Some(hosts) = &self.hosts else { return true };
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || matches!(name.rsplit('.').next(), Some("localhost" | "internal"))
            || hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(&name))
    }
}

/// CORS only hides the answer from a page: a form or a `text/plain` POST would still be run. So it is refused here.
async fn refuse_other_sites(State(sites): State<Arc<Sites>>, request: Request, next: Next) -> Result<Response> {
    let headers = request.headers();
    let host = text(headers, header::HOST);
    if let Some(host) = host.filter(|host| !sites.allows_host(host)) {
        let message = format!("the host name {host} is not allowed; start the server with --allow-host or --api-key");
        return Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message));
    }
    if let Some(origin) = text(headers, header::ORIGIN) {
        // Behind a proxy that rewrites the host, only the browser can tell.
        let same_origin = text(headers, "sec-fetch-site") == Some("same-origin")
            || origin.split_once("://").is_some_and(|(_, authority)| Some(authority) == host);
        if !same_origin && !sites.allows_origin(origin.as_bytes()) {
            let message = format!("pages from {origin} are not allowed; start the server with --allow-origin");
            return Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
        }
    }
    Ok(next.run(request).await)
}

fn cors(sites: Arc<Sites>) -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| sites.allows_origin(origin.as_bytes())))
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .allow_private_network(true)
        .expose_headers([header::RETRY_AFTER, CONTEXT_HEADER])
        .max_age(Duration::from_secs(600))
}

/// A header's value. One that is not ASCII reads as empty, and so matches nothing.
fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
