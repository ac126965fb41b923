//! Requests to the soak's own server, with every fault in its answers turned into a finding.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rekindle_server::STEPS_HEADER;
use reqwest::blocking::Response;
use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;

use super::findings::{Check, Outcome, Trouble};
use crate::server_process::ServerProcess;
use crate::status::Status;

pub const POLL: Duration = Duration::from_millis(20);

pub struct Server {
    process: ServerProcess,
    killed: AtomicBool,
    /// A request that takes longer has hung.
    pub patience: Duration,
}

impl Server {
    pub fn new(process: ServerProcess, patience: Duration) -> Self {
        Self { process, killed: AtomicBool::new(false), patience }
    }

    /// With SIGKILL.
    pub fn kill(&self) {
        self.killed.store(true, SeqCst);
        self.process.child.kill();
    }

    /// Resident bytes, unless the process has ended.
    pub fn memory(&self) -> Option<u64> {
        self.process.child.resident_bytes()
    }

    /// A panic on a thread that serves no request shows only here.
    pub fn check_log(&self) -> Outcome {
        let log = fs::read_to_string(&self.process.log).map_err(|error| Check::ServerErrors.broken(error))?;
        let alarm = log.lines().find(|line| line.contains("panicked") || line.trim_start().starts_with("ERROR"));
        alarm.map_or(Ok(()), |line| Err(Check::ServerErrors.broken(format!("the server logged `{line}`"))))
    }

    pub fn status(&self) -> Outcome<Status> {
        parse(&self.call(Method::GET, "/status", Vec::new())?)
    }

    /// The body of the answer to a sound request.
    pub fn call(&self, method: Method, route: &str, body: Vec<u8>) -> Outcome<Vec<u8>> {
        let (status, body) = self.try_call(method, route, body)?;
        let check = if status == StatusCode::NOT_FOUND { Check::Contexts } else { Check::Statuses };
        check.require(status.is_success(), || answered(route, status, &body)).map(|()| body)
    }

    /// The same for a request that may be refused.
    pub fn try_call(&self, method: Method, route: &str, body: Vec<u8>) -> Outcome<(StatusCode, Vec<u8>)> {
        self.exchange(method, route, body).map(|(status, _, body)| (status, body))
    }

    /// How many of the model's steps a completion took, from its arrival to its end.
    pub fn steps_for(&self, route: &str, body: Vec<u8>) -> Outcome<u64> {
        let (status, headers, body) = self.exchange(Method::POST, route, body)?;
        let steps = headers.get(STEPS_HEADER).and_then(|steps| steps.to_str().ok()?.parse().ok());
        steps.ok_or_else(|| Check::Fairness.broken(answered(route, status, &body)))
    }

    fn exchange(&self, method: Method, route: &str, body: Vec<u8>) -> Outcome<(StatusCode, HeaderMap, Vec<u8>)> {
        self.require_alive()?;
        let request = self.process.client.request(method, route).timeout(self.patience).body(body);
        let read = |response: Response| Ok((response.status(), response.headers().clone(), response.bytes()?.to_vec()));
        let (status, headers, body) =
            request.send().and_then(read).map_err(|error| self.blame(route, error.is_timeout(), error.into()))?;
        Check::ServerErrors.require(!status.is_server_error(), || answered(route, status, &body))?;
        Ok((status, headers, body))
    }

    /// The bytes of a POST request.
    pub fn raw_request(&self, route: &str, body: &[u8]) -> Vec<u8> {
        let ServerProcess { address, key, .. } = &self.process;
        let headers = format!("host: {address}\r\nauthorization: Bearer {key}\r\ncontent-length: {}", body.len());
        [format!("POST {route} HTTP/1.1\r\nconnection: close\r\n{headers}\r\n\r\n").as_bytes(), body].concat()
    }

    /// Sends `bytes`, reads up to `listen` bytes of the answer, and closes the connection.
    pub fn hang_up(&self, bytes: &[u8], listen: u64) -> Outcome<Vec<u8>> {
        self.converse(bytes, listen).map(|(_, heard)| heard)
    }

    /// Posts a request, and returns its connection with nothing read but the status.
    pub fn leave_unread(&self, route: &str, body: &[u8]) -> Outcome<TcpStream> {
        const ACCEPTED: &[u8] = b"HTTP/1.1 200";
        let (stream, heard) = self.converse(&self.raw_request(route, body), ACCEPTED.len() as u64)?;
        let refused = || format!("{route} answered {}", String::from_utf8_lossy(&heard));
        Check::Statuses.require(heard == ACCEPTED, refused).map(|()| stream)
    }

    fn converse(&self, bytes: &[u8], listen: u64) -> Outcome<(TcpStream, Vec<u8>)> {
        self.require_alive()?;
        let converse = || {
            let (mut stream, mut heard) =
                (TcpStream::connect_timeout(&self.process.address, self.patience)?, Vec::new());
            stream.set_read_timeout(Some(self.patience))?;
            stream.set_write_timeout(Some(self.patience))?;
            stream.write_all(bytes)?;
            (&stream).take(listen).read_to_end(&mut heard).map(|_| (stream, heard))
        };
        let (stream, heard) = converse().map_err(|error: io::Error| {
            let timed_out = matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut);
            self.blame("a bare connection", timed_out, error.into())
        })?;
        self.require_alive()?;
        Check::ServerErrors.require(!heard.starts_with(b"HTTP/1.1 5"), || String::from_utf8_lossy(&heard).into())?;
        Ok((stream, heard))
    }

    /// The port of a server that was killed may be anybody's.
    fn require_alive(&self) -> Outcome {
        if self.killed.load(SeqCst) { Err(Trouble::Interrupted) } else { Ok(()) }
    }

    fn blame(&self, what: &str, timed_out: bool, error: anyhow::Error) -> Trouble {
        match self.require_alive() {
            Err(interrupted) => interrupted,
            Ok(()) if timed_out => Check::Hangs.broken(format!("{what} had no answer after {:.0?}", self.patience)),
            Ok(()) => Check::ServerErrors.broken(format!("{what} failed: {error:#}")),
        }
    }
}

pub fn answered(route: &str, status: StatusCode, body: &[u8]) -> String {
    format!("{route} answered {status}: {:.300}", String::from_utf8_lossy(body))
}

pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Outcome<T> {
    crate::http::parse(&String::from_utf8_lossy(body)).map_err(|error| Check::ServerErrors.broken(error))
}
