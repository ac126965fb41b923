//! As much of the Hugging Face Hub as a download needs, on loopback. It serves the fixtures as `OWNER/FAMILY`.
//!
//! Like the Hub, it redirects a request for weights to a storage server, and one for a small file to itself.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::fixture;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// Opens the models of the owners `private` and `gated`.
pub const TOKEN: &str = "hf_letmein";
pub const ERROR_PAGE: &[u8] = b"<html>Too many requests</html>";

pub type Files = BTreeMap<String, Vec<u8>>;

pub struct MockHub {
    state: Arc<State>,
    servers: Vec<JoinHandle<()>>,
}

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// Empty for a listing.
    pub file: String,
    /// The first byte asked for, and the last if one is given.
    pub range: Option<(usize, Option<usize>)>,
    pub has_token: bool,
    pub is_to_storage: bool,
    /// Whether it is a GET of the file's content, after all redirects.
    pub is_download: bool,
}

#[derive(Clone, Copy)]
pub enum Fault {
    /// The connection is closed unanswered.
    Closed,
    /// Nothing is answered until the client gives up.
    Silent,
    /// `ERROR_PAGE` is sent with this status.
    ErrorPage(u16),
    /// A 429 that asks for an hour's wait.
    RateLimited,
    ChangedByte,
    /// The connection breaks after so many bytes of the body.
    CutAfter(usize),
    StalledAfter(usize),
    Delayed(Duration),
    IgnoredRange,
    NoLength,
    /// The same path is to be asked of the storage server.
    Redirected,
    /// This header comes before the others.
    Header(&'static str),
    /// The ETag is this function of the content.
    Etag(fn(&[u8]) -> String),
    /// The listing is empty, and goes on at the storage server.
    NextPageAtStorage,
}

type Faults = Arc<dyn Fn(&Request) -> Option<Fault> + Send + Sync>;

struct State {
    hub: SocketAddr,
    storage: SocketAddr,
    requests: Mutex<Vec<Request>>,
    faults: Mutex<Faults>,
    repositories: Mutex<BTreeMap<String, Files>>,
    stopping: AtomicBool,
}

impl MockHub {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let state = Arc::new(State {
            hub: listeners[0].local_addr().unwrap(),
            storage: listeners[1].local_addr().unwrap(),
            requests: Mutex::default(),
            faults: Mutex::new(Arc::new(|_| None)),
            repositories: Mutex::default(),
            stopping: AtomicBool::new(false),
        });
        let servers = listeners.map(|listener| {
            let state = state.clone();
            thread::spawn(move || {
                thread::scope(|scope| {
                    for stream in listener.incoming().take_while(|_| !state.stopping.load(Ordering::SeqCst)) {
                        scope.spawn(|| state.answer(stream.unwrap()));
                    }
                });
            })
        });
        Self { state, servers: servers.into() }
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.state.hub)
    }

    /// Serves `files` as `OWNER/name`.
    pub fn publish(&self, name: &str, files: Files) {
        self.state.repositories.lock().unwrap().insert(name.to_owned(), files);
    }

    pub fn set_faults(&self, faults: impl Fn(&Request) -> Option<Fault> + Send + Sync + 'static) {
        *self.state.faults.lock().unwrap() = Arc::new(faults);
    }

    /// Spoils every download of `file`.
    pub fn spoil(&self, file: &'static str, fault: Fault) {
        self.set_faults(move |request| (request.is_download && request.file == file).then_some(fault));
    }

    pub fn recover(&self) {
        self.set_faults(|_| None);
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.requests.lock().unwrap())
    }

    /// The first byte of each download of `file` among those.
    pub fn take_offsets(&self, file: &str) -> Vec<usize> {
        let downloads = self.take_requests().into_iter().filter(|request| request.is_download && request.file == file);
        downloads.map(|request| request.range.map_or(0, |(first, _)| first)).collect()
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.state.stopping.store(true, Ordering::SeqCst);
        for (address, server) in [self.state.hub, self.state.storage].into_iter().zip(self.servers.drain(..)) {
            if TcpStream::connect(address).is_ok() && server.join().is_err() && !thread::panicking() {
                panic!("the mock hub got a request that it does not know");
            }
        }
    }
}

impl State {
    fn answer(&self, mut stream: TcpStream) {
        stream.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
        let Some(mut request) = self.read_request(&stream) else { return };
        self.requests.lock().unwrap().push(request.clone());
        let faults = self.faults.lock().unwrap().clone();
        let fault = faults(&request);
        if let Some(Fault::IgnoredRange) = fault {
            request.range = None;
        }
        let (mut status, mut headers, mut body) = self.respond(&request);
        let mut sent = if request.method == "HEAD" { 0 } else { usize::MAX };
        match fault {
            Some(Fault::Closed) => return,
            Some(Fault::Silent) => return drop(stream.read(&mut [0])),
            Some(Fault::ErrorPage(code)) => (status, headers, body) = (code, "server: mock".into(), ERROR_PAGE.into()),
            Some(Fault::RateLimited) => (status, headers) = (429, "retry-after: 3600".into()),
            Some(Fault::Redirected) => {
                (status, headers) = (307, format!("location: http://{}{}", self.storage, request.path));
            }
            Some(Fault::ChangedByte) => *body.last_mut().unwrap() ^= 1,
            Some(Fault::CutAfter(bytes) | Fault::StalledAfter(bytes)) => sent = bytes,
            Some(Fault::Delayed(time)) => thread::sleep(time),
            Some(Fault::Header(header)) => headers = format!("{header}\r\n{headers}"),
            Some(Fault::Etag(of)) => {
                let files = fixture_files(request.path.split('/').nth(2).unwrap()).unwrap_or_default();
                if let Some(content) = files.get(&request.file) {
                    headers = headers.replace(&etag(&request.file, content), &of(content));
                }
            }
            Some(Fault::NextPageAtStorage) => {
                let next = format!("<http://{}{}>; rel=\"next\"", self.storage, request.path);
                (headers, body) = (format!("link: </first>; rel=\"first\", {next}"), b"[]".into());
            }
            Some(Fault::IgnoredRange | Fault::NoLength) | None => {}
        }
        if !matches!(fault, Some(Fault::NoLength)) {
            headers = format!("{headers}\r\ncontent-length: {}", body.len());
        }
        let head = format!("HTTP/1.1 {status} Mock\r\n{headers}\r\nconnection: close\r\n\r\n");
        // A client may hang up once it has what it wants.
        stream.write_all(&[head.as_bytes(), &body[..sent.min(body.len())]].concat()).ok();
        if let Some(Fault::StalledAfter(_)) = fault {
            drop(stream.read(&mut [0]));
        }
    }

    fn read_request(&self, stream: &TcpStream) -> Option<Request> {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let [method, path, _] = head.first()?.split(' ').collect::<Vec<_>>()[..] else { return None };
        let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        Some(Request {
            method: method.to_owned(),
            path: path.to_owned(),
            file: if path.starts_with("/api/") { "" } else { path.splitn(6, '/').last()? }.to_owned(),
            range: range.map(|(first, last)| (first.parse().unwrap(), last.parse().ok())),
            has_token: head.contains(&format!("authorization: Bearer {TOKEN}")),
            is_to_storage: stream.local_addr().unwrap() == self.storage,
            is_download: method == "GET" && path.contains("/content/"),
        })
    }

    /// The status, the headers and the body.
    fn respond(&self, request: &Request) -> (u16, String, Vec<u8>) {
        let (owner, name, route) = match request.path.split('/').collect::<Vec<_>>()[1..] {
            ["api", "models", owner, name, "tree", _] => (owner, name, "tree"),
            [owner, name, route @ ("resolve" | "signed" | "content"), _, _, ..] => (owner, name, route),
            _ => panic!("unexpected request {request:?}"),
        };
        let files = self.repositories.lock().unwrap().get(name).cloned().or_else(|| fixture_files(name));
        let is_authorized = request.has_token || request.is_to_storage;
        let refuse = |status, header: &str| (status, header.to_owned(), Vec::new());
        let files = match files {
            _ if owner == "gated" && !is_authorized => return refuse(401, "x-error-code: GatedRepo"),
            Some(files) if owner != "private" || is_authorized => files,
            _ if is_authorized => return refuse(404, "x-error-code: RepoNotFound"),
            _ => return refuse(401, "www-authenticate: Bearer"),
        };
        if route == "tree" {
            let entries = files.keys().map(|path| json!({"type": "file", "oid": COMMIT, "size": 1, "path": path}));
            return (200, "content-type: application/json".into(), Value::from_iter(entries).to_string().into());
        }
        let commit = format!("x-repo-commit: {COMMIT}");
        let Some(content) = files.get(&request.file) else {
            return refuse(404, &format!("{commit}\r\nx-error-code: EntryNotFound"));
        };
        let etag = etag(&request.file, content);
        let path_via = |next: &str| request.path.replacen(&format!("/{route}/"), &format!("/{next}/"), 1);
        let linked = format!("{commit}\r\nx-linked-etag: \"{etag}\"");
        let described =
            if request.is_to_storage { "etag: \"storage\"".into() } else { format!("{commit}\r\netag: \"{etag}\"") };
        match (route, request.range) {
            ("resolve", _) if is_in_lfs(&request.file) => {
                let location = format!("http://{}{}", self.storage, path_via("signed"));
                (302, format!("{linked}\r\nx-linked-size: {}\r\nlocation: {location}", content.len()), b"Found".into())
            }
            ("resolve", _) => (307, format!("{linked}\r\nlocation: {}", path_via("content")), b"Moved".into()),
            ("signed", _) => (302, format!("location: {}", path_via("content")), Vec::new()),
            (_, None) => (200, described, content.clone()),
            (_, Some((first, last))) => {
                let (size, last) = (content.len(), last.unwrap_or(usize::MAX).min(content.len() - 1));
                (
                    206,
                    format!("{described}\r\ncontent-range: bytes {first}-{last}/{size}"),
                    content[first..=last].into(),
                )
            }
        }
    }
}

pub fn fixture_files(family: &str) -> Option<Files> {
    let paths =
        fs::read_dir(fixture::path(family)).ok()?.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    Some(paths.map(|path| (path.file_name().unwrap().to_str().unwrap().into(), fs::read(path).unwrap())).collect())
}

pub fn etag(file: &str, content: &[u8]) -> String {
    let hash = if is_in_lfs(file) {
        Sha256::digest(content).to_vec()
    } else {
        Sha1::digest([format!("blob {}\0", content.len()).as_bytes(), content].concat()).to_vec()
    };
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_in_lfs(file: &str) -> bool {
    file.ends_with(".safetensors") || file.ends_with(".gguf")
}
