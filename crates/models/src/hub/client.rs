//! Requests to the Hub: a model's list of files, a file's metadata, and a range of its bytes.
//!
//! The crate `hf-hub` 1.0 cannot make them. It checks neither status nor hash, cannot be kept from Xet, which cannot
//! resume, and hides the headers of redirects and whether a server honoured a range.

use std::io::{self, Read};
use std::ops::Range;
use std::time::Duration;

use reqwest::blocking::{RequestBuilder, Response};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;

use super::environment;
use super::retry::{Failure, Patience};

const USER_AGENT: &str = concat!("rekindle/", env!("CARGO_PKG_VERSION"));
const MAX_LISTED_FILES: usize = 10_000;
const MAX_PAGES: usize = 200;
const MAX_PAGE_BYTES: u64 = 32 << 20;
const MAX_REDIRECTS: usize = 10;
/// `huggingface_hub` gives 50 GB as the most that the Hub's CDN sends in one response.
const MAX_RESPONSE_BYTES: u64 = 32 << 30;

pub struct Client {
    http: reqwest::blocking::Client,
    endpoint: Url,
    token: Option<String>,
    model: String,
}

/// What the Hub says about a file.
pub struct Metadata {
    /// The commit that the revision stands for. Some mirrors leave it out for a file that does not exist.
    pub commit: Option<String>,
    /// `None` if the model has no such file.
    pub file: Option<RemoteFile>,
}

pub struct RemoteFile {
    url: Url,
    pub etag: String,
    /// Some proxies drop it.
    pub size: Option<u64>,
}

/// A file or a folder in a listing.
#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
}

/// Takes each piece of a download.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Failure>;

impl Client {
    pub fn new(model: &str) -> Result<Self, Failure> {
        let endpoint = Url::parse(&environment::endpoint()).ok().filter(|url| url.has_host());
        let endpoint = endpoint.ok_or_else(|| Failure::Permanent("HF_ENDPOINT is not an HTTP address".into()))?;
        // A blocking client applies its time-out to each read, not to the whole download.
        let http = reqwest::blocking::Client::builder().timeout(environment::download_timeout());
        let http = http.user_agent(USER_AGENT).redirect(Policy::none()).build().map_err(|e| Failure::network(&e))?;
        Ok(Self { http, endpoint, token: environment::token(), model: model.to_owned() })
    }

    pub fn list(&self, revision: &str, patience: Patience) -> Result<Vec<String>, Failure> {
        let timeout = patience.limit(environment::metadata_timeout());
        let mut url = self.url(["api", "models"].into_iter().chain(self.model.split('/')).chain(["tree", revision]));
        url.set_query(Some("recursive=true"));
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let (entries, next) = patience.retry(|| self.page(&url, timeout))?;
            files.extend(entries.into_iter().filter(|entry| entry.r#type == "file").map(|entry| entry.path));
            match next.filter(|_| files.len() < MAX_LISTED_FILES) {
                Some(next) => url = next,
                None => return Ok(files),
            }
        }
        Err(Failure::Permanent(format!("the list of files has more than {MAX_PAGES} pages")))
    }

    /// One page of a listing, and the address of the next.
    fn page(&self, url: &Url, timeout: Duration) -> Result<(Vec<Entry>, Option<Url>), Failure> {
        let mut responses = self.send(Method::GET, url.clone(), |request| request.timeout(timeout))?;
        let response = responses.pop().expect("a request was sent");
        if !response.status().is_success() {
            return Err(refusal(&response));
        }
        let links = response.headers().get_all("link");
        let next = links.iter().find_map(|links| response.url().join(next_link(links.to_str().ok()?)?).ok());
        let mut body = Vec::new();
        response.take(MAX_PAGE_BYTES).read_to_end(&mut body).map_err(|error| Failure::network(&error))?;
        let entries = serde_json::from_slice(&body);
        Ok((entries.map_err(|_| Failure::transient("the server's answer is not a list of files"))?, next))
    }

    pub fn metadata(&self, revision: &str, file: &str, patience: Patience) -> Result<Metadata, Failure> {
        let timeout = patience.limit(environment::metadata_timeout());
        let responses = patience.retry(|| {
            let responses =
                self.send(Method::HEAD, self.file_url(revision, file), |request| request.timeout(timeout))?;
            let last = responses.last().expect("a request was sent");
            if last.status().is_success() || describes_linked_file(last) || is_missing_file(last) {
                Ok(responses)
            } else {
                Err(refusal(last))
            }
        })?;
        let last = responses.last().expect("a request was sent");
        // A storage server's own ETag is not the file's hash, so only the Hub's responses count.
        let from_hub = || responses.iter().rev().filter(|response| header(response, "x-repo-commit").is_some());
        let commit = from_hub().find_map(|response| header(response, "x-repo-commit")).map(str::to_owned);
        if is_missing_file(last) {
            return Ok(Metadata { commit, file: None });
        }
        let etag = ["x-linked-etag", "etag"].iter().find_map(|name| from_hub().find_map(|hop| header(hop, name)));
        let (Some(etag), Some(known_commit)) = (etag, &commit) else {
            return Err(Failure::Permanent("the server names no commit or ETag, as the Hub would".into()));
        };
        let size = header(last, "x-linked-size").or(header(last, "content-length"));
        let file = RemoteFile {
            url: self.file_url(known_commit, file),
            etag: etag.trim_start_matches("W/").trim_matches('"').to_owned(),
            size: size.and_then(|size| size.parse().ok()),
        };
        Ok(Metadata { commit, file: Some(file) })
    }

    /// Passes those of the file's bytes that lie in `range` to `sink`. A broken connection is resumed where it ended.
    pub fn download(
        &self,
        file: &RemoteFile,
        range: Range<u64>,
        patience: Patience,
        sink: Sink,
    ) -> Result<(), Failure> {
        let mut remaining = range.start..range.end.min(file.size.unwrap_or(u64::MAX));
        while !remaining.is_empty() {
            patience.retry(|| {
                let start = remaining.start;
                match self.receive(file, &mut remaining, patience, sink) {
                    // Only attempts that bring nothing count against the limit.
                    Err(Failure::Transient { .. }) if remaining.start > start => Ok(()),
                    outcome => outcome,
                }
            })?;
        }
        Ok(())
    }

    /// Makes one request for the `remaining` bytes, and takes those that arrive off the range.
    fn receive(
        &self,
        file: &RemoteFile,
        remaining: &mut Range<u64>,
        patience: Patience,
        sink: Sink,
    ) -> Result<(), Failure> {
        let range = range_header(remaining, file.size);
        let mut responses = self.send(Method::GET, file.url.clone(), |mut request| {
            if let Some(range) = &range {
                request = request.header("range", range);
            }
            if patience == Patience::Brief {
                request = request.timeout(patience.limit(environment::download_timeout()));
            }
            request
        })?;
        let mut response = responses.pop().expect("a request was sent");
        let unwanted = bytes_before(&response, remaining.start, file.size)?;
        let broken = |error: io::Error| Failure::network(&error);
        io::copy(&mut response.by_ref().take(unwanted), &mut io::sink()).map_err(broken)?;

        let mut buffer = vec![0; 256 << 10];
        while !remaining.is_empty() {
            let count = response.by_ref().take(remaining.end - remaining.start).read(&mut buffer).map_err(broken)?;
            match count {
                0 if file.size.is_some() => return Err(Failure::transient("the response ended before the file did")),
                0 => remaining.end = remaining.start,
                _ => sink(&buffer[..count])?,
            }
            remaining.start += count as u64;
        }
        Ok(())
    }

    /// Follows redirects, and returns every response on the way. Only the endpoint itself is sent the token.
    fn send(
        &self,
        method: Method,
        mut url: Url,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Vec<Response>, Failure> {
        let mut responses = Vec::new();
        for _ in 0..=MAX_REDIRECTS {
            // With compression, lengths and ranges would not count the file's own bytes.
            let mut request = self.http.request(method.clone(), url.clone()).header("accept-encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.bearer_auth(token);
            }
            let response = complete(request).send().map_err(|error| Failure::network(&error))?;
            let is_answer =
                !response.status().is_redirection() || (method == Method::HEAD && describes_linked_file(&response));
            let next = header(&response, "location").filter(|_| !is_answer).and_then(|target| url.join(target).ok());
            responses.push(response);
            match next {
                Some(next) => url = next,
                None => return Ok(responses),
            }
        }
        Err(Failure::Permanent(format!("the server redirected more than {MAX_REDIRECTS} times")))
    }

    fn file_url(&self, revision: &str, file: &str) -> Url {
        self.url(self.model.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("the endpoint has a host").pop_if_empty().extend(segments);
        url
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The target in a `Link` header such as `<target>; rel="next"`.
fn next_link(links: &str) -> Option<&str> {
    let is_next = |parameter: &str| matches!(parameter.trim(), "rel=\"next\"" | "rel=next");
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.split([';', ',']).any(is_next)).map(|(target, _)| target)
}

/// The Hub redirects to storage for a large file, and puts the file's metadata on the redirect.
fn describes_linked_file(response: &Response) -> bool {
    response.status().is_redirection() && header(response, "x-linked-size").is_some()
}

fn is_missing_file(response: &Response) -> bool {
    response.status() == StatusCode::NOT_FOUND
        && matches!(header(response, "x-error-code"), None | Some("EntryNotFound"))
}

fn refusal(response: &Response) -> Failure {
    let retry_after = header(response, "retry-after").and_then(|seconds| seconds.parse().ok());
    Failure::status(response.status(), header(response, "x-error-code"), retry_after.map(Duration::from_secs))
}

/// `None` asks for the whole file.
fn range_header(wanted: &Range<u64>, size: Option<u64>) -> Option<String> {
    let end = if size.is_some() { wanted.end.min(wanted.start.saturating_add(MAX_RESPONSE_BYTES)) } else { wanted.end };
    if end < size.unwrap_or(u64::MAX) {
        Some(format!("bytes={}-{}", wanted.start, end - 1))
    } else {
        (wanted.start > 0).then(|| format!("bytes={}-", wanted.start))
    }
}

/// Checks that a response holds the file, and returns how many bytes of its body lie before the offset `start`.
fn bytes_before(response: &Response, start: u64, size: Option<u64>) -> Result<u64, Failure> {
    match response.status() {
        // A server may ignore the range and send the whole file.
        StatusCode::OK => match response.content_length().zip(size) {
            Some((sent, size)) if sent != size => {
                Err(Failure::transient(format!("the server sent {sent} bytes for a file of {size}")))
            }
            _ => Ok(start),
        },
        StatusCode::PARTIAL_CONTENT => {
            let range = header(response, "content-range").and_then(|range| range.strip_prefix("bytes "));
            let first = range.and_then(|range| range.split_once('-')?.0.parse().ok());
            let unwanted = first.and_then(|first| start.checked_sub(first));
            unwanted.ok_or_else(|| Failure::transient("the server sent another range than was asked for"))
        }
        status => Err(match refusal(response) {
            // The model is known to exist, so this comes from storage, as for a signed URL that has expired.
            Failure::UnknownModel => Failure::transient(format!("the server answered {status}")),
            failure => failure,
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_file_is_requested_in_ranges() {
        let size = 60 << 30;
        assert_eq!(range_header(&(0..size), Some(size)).unwrap(), "bytes=0-34359738367");
        assert_eq!(range_header(&(32 << 30..size), Some(size)).unwrap(), "bytes=34359738368-");
        assert_eq!(range_header(&(0..100), Some(100)), None);
    }
}
