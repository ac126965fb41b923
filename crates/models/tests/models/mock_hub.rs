//! As much of the Hugging Face Hub as a download needs, on loopback. It serves the fixtures as `OWNER/FAMILY`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use crate::fixture;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// Opens the models of the owners `private` and `gated`.
pub const TOKEN: &str = "hf_letmein";

pub struct MockHub {
    address: SocketAddr,
    state: Arc<State>,
    server: Option<JoinHandle<()>>,
}

#[derive(Default)]
pub struct State {
    requests: Mutex<Vec<String>>,
    /// Whether the connection breaks halfway through the weights.
    pub cuts_weights: AtomicBool,
    /// Whether every connection is closed unanswered.
    pub is_down: AtomicBool,
    stopping: AtomicBool,
}

impl MockHub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, state) = (listener.local_addr().unwrap(), Arc::<State>::default());
        let shared = state.clone();
        let server = thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !shared.stopping.load(Ordering::SeqCst)) {
                shared.answer(stream.unwrap());
            }
        });
        Self { address, state, server: Some(server) }
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// The method and path of each request since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.requests.lock().unwrap())
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.state.stopping.store(true, Ordering::SeqCst);
        if TcpStream::connect(self.address).is_ok() {
            self.server.take().unwrap().join().unwrap();
        }
    }
}

impl State {
    fn answer(&self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let Some((request, _)) = head.first().and_then(|line| line.rsplit_once(' ')) else { return };
        self.requests.lock().unwrap().push(request.to_owned());
        if self.is_down.load(Ordering::SeqCst) {
            return;
        }
        let (method, owner, family, file) = match request.split('/').collect::<Vec<_>>()[..] {
            [method, owner, family, "resolve", _, file] => (method, owner, family, file),
            [method, "api", "models", owner, family, "tree", _] => (method, owner, family, ""),
            _ => panic!("unexpected request {request}"),
        };
        let authorized = head.iter().any(|line| line.eq_ignore_ascii_case(&format!("authorization: Bearer {TOKEN}")));
        let (folder, commit) = (fixture::path(family), format!("x-repo-commit: {COMMIT}"));
        let (status, headers, body) = match fs::read(folder.join(file)) {
            _ if owner == "gated" && !authorized => (401, "x-error-code: GatedRepo".into(), Vec::new()),
            _ if (owner == "private" || !folder.exists()) && !authorized => {
                (401, "www-authenticate: Bearer".into(), Vec::new())
            }
            _ if !folder.exists() => (404, "x-error-code: RepoNotFound".into(), Vec::new()),
            _ if file.is_empty() => (200, "content-type: application/json".into(), listing(&folder)),
            Ok(body) => (200, format!("{commit}\r\netag: \"{}\"", blake3::hash(&body)), body),
            Err(_) => (404, format!("{commit}\r\nx-error-code: EntryNotFound"), Vec::new()),
        };
        let sent = match method.trim() {
            "HEAD" => 0,
            _ if file.ends_with(".safetensors") && self.cuts_weights.load(Ordering::SeqCst) => body.len() / 2,
            _ => body.len(),
        };
        let length = body.len();
        let head =
            format!("HTTP/1.1 {status} Mock\r\n{headers}\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n");
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).unwrap();
    }
}

fn listing(folder: &Path) -> Vec<u8> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let entries = names.map(|path| serde_json::json!({"type": "file", "oid": COMMIT, "size": 1, "path": path}));
    serde_json::Value::from_iter(entries).to_string().into()
}
