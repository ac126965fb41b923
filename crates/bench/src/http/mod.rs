//! The client through which Rekindle's server and any other are measured.

mod loopback;

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
pub(crate) use loopback::Loopback;
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::{Method, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Long prompts on a CPU take many minutes.
const TIMEOUT: Duration = Duration::from_hours(1);
/// Listing models does not, and a wrong address should be found out soon.
const GREETING_TIMEOUT: Duration = Duration::from_secs(20);
/// No answer that is expected comes near this.
const MAX_ANSWER_BYTES: u64 = 64 << 20;

/// Where an OpenAI-compatible server is.
#[derive(Clone)]
pub struct Endpoint {
    /// With or without `/v1`.
    pub url: Url,
    pub api_key: Option<String>,
}

pub(crate) struct Client {
    http: reqwest::blocking::Client,
    endpoint: Endpoint,
    /// The first that the server lists.
    pub model: Listed,
}

#[derive(Deserialize)]
struct Models {
    data: Vec<Listed>,
}

#[derive(Default, Deserialize)]
pub(crate) struct Listed {
    pub id: String,
    pub owned_by: Option<String>,
    pub max_model_len: Option<usize>,
}

impl Client {
    pub fn connect(endpoint: &Endpoint) -> Result<Self> {
        // A proxy would be measured too. Servers close idle connections while the other side has its turn.
        let mut http = reqwest::blocking::Client::builder().no_proxy().pool_max_idle_per_host(0).timeout(TIMEOUT);
        if endpoint.url.scheme() == "http" {
            // Plain HTTP must work on a machine that has no certificates.
            http = http.tls_certs_only([]);
        }
        let mut client = Self { http: http.build()?, endpoint: endpoint.clone(), model: Listed::default() };
        let address = client.address();
        let models: Models = answer(client.request(Method::GET, "/v1/models").timeout(GREETING_TIMEOUT))
            .with_context(|| format!("no OpenAI-compatible server answers at {address}"))?;
        client.model = models.data.into_iter().next().with_context(|| format!("{address} lists no model"))?;
        Ok(client)
    }

    /// For messages and reports, so without any credentials.
    pub fn address(&self) -> String {
        self.endpoint.url.origin().ascii_serialization()
    }

    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let root = self.endpoint.url.as_str().trim_end_matches('/').trim_end_matches("/v1");
        let request = self.http.request(method, format!("{root}{route}"));
        match &self.endpoint.api_key {
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }
}

/// A `cache_salt` that no request has had.
pub(crate) fn fresh_salt() -> String {
    format!("{:032x}", fastrand::u128(..))
}

/// The body of a successful response, as it arrives.
pub(crate) fn send(request: RequestBuilder) -> Result<impl Read> {
    let response = request.send()?;
    let (url, status) = (response.url().clone(), response.status());
    let body = Response::take(response, MAX_ANSWER_BYTES);
    if !status.is_success() {
        bail!("{url} answered {status}: {:.300}", read(body)?);
    }
    Ok(body)
}

pub(crate) fn read(mut body: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    body.read_to_end(&mut bytes)?;
    ensure!((bytes.len() as u64) < MAX_ANSWER_BYTES, "the server's answer exceeds {MAX_ANSWER_BYTES} bytes");
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub(crate) fn answer<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    parse(&read(send(request)?)?)
}

pub(crate) fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).with_context(|| format!("the server gave the unexpected answer `{json:.300}`"))
}
