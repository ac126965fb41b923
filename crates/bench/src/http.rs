//! The client through which Rekindle's server and any other are measured.

use std::io::{BufRead, BufReader, Read};
use std::net::Ipv4Addr;
use std::time::Duration;
use std::{future, thread};

use anyhow::{Context, Result, bail, ensure};
use rekindle_engine::Engine;
use rekindle_server::{Config, Server};
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::{Method, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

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

#[derive(Clone)]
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

#[derive(Clone, Default, Deserialize)]
pub(crate) struct Listed {
    pub id: String,
    pub owned_by: Option<String>,
    pub max_model_len: Option<usize>,
    /// Only llama-server has it.
    pub meta: Option<Meta>,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Meta {
    /// The bytes of the weights.
    pub size: Option<u64>,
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

    pub fn describe(&self) -> String {
        format!("the server of {} at {}", self.model.id, self.address())
    }

    /// A request for `tokens` greedy tokens after `prompt`, with the fields of `more` besides.
    pub fn completion(&self, prompt: &[u32], tokens: usize, more: Value) -> RequestBuilder {
        let body = json!({ "model": self.model.id, "prompt": prompt, "max_tokens": tokens, "temperature": 0 });
        self.request(Method::POST, "/v1/completions").json(&with(&body, more))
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

/// Rekindle's own server inside this process, so that it is measured through the same client as any other. It serves
/// until it is dropped.
pub(crate) struct Loopback {
    pub endpoint: Endpoint,
    _runtime: Runtime,
}

impl Loopback {
    pub fn start(engine: &Engine) -> Result<Self> {
        let runtime = Runtime::new()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        // The key keeps other users of the machine out of the measurement.
        let (url, api_key) = (format!("http://{}", listener.local_addr()?).parse()?, Some(fresh_salt()));
        let server = Server::new(engine.clone(), Config { api_key: api_key.clone(), ..Config::default() })?;
        runtime.spawn(server.run(listener, future::pending()));
        Ok(Self { endpoint: Endpoint { url, api_key }, _runtime: runtime })
    }
}

/// The fields of `body`, and over them those of `more`.
pub(crate) fn with(body: &Value, more: Value) -> Value {
    [body, &more]
        .into_iter()
        .filter_map(Value::as_object)
        .flatten()
        .map(|(name, value)| (name, value.clone()))
        .collect()
}

/// Sends a request for each of `items`, all at once.
pub(crate) fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    send: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|scope| {
        let requests = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| send(item))));
        requests.into_iter().map(|request| request.join().expect("a request does not panic")).collect()
    })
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

/// The server-sent events of a successful response, each as it arrives.
pub(crate) fn events<T: DeserializeOwned>(request: RequestBuilder) -> Result<impl Iterator<Item = Result<T>>> {
    Ok(BufReader::new(send(request)?).lines().filter_map(|line| match line {
        Ok(line) => line.strip_prefix("data:").map(str::trim).filter(|&data| data != "[DONE]").map(parse),
        Err(error) => Some(Err(error.into())),
    }))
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
