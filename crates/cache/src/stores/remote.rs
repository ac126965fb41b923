//! A store that replicas share over the network. Every call has a deadline.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use tokio::runtime::{Builder, Runtime};
use url::Url;

use super::redis::Redis;
use super::s3::S3;
use super::{NameFilter, Store};

/// A store that takes longer than this, plus the time for the bytes at [`SLOWEST_RATE`], counts as down.
const PATIENCE: Duration = Duration::from_secs(2);
/// Bytes a second for each of the loads that run at once.
const SLOWEST_RATE: f64 = 4e6;
const CLEAR_TIMEOUT: Duration = Duration::from_secs(120);

/// A `redis://`, `rediss://` or `s3://` address. It never shows its credentials, even in debug output or an error.
#[derive(Clone)]
pub struct RemoteUrl(Url);

impl RemoteUrl {
    /// The whole address, for handing to another process. It must not be shown.
    pub fn expose_secret(&self) -> &str {
        self.0.as_str()
    }
}

impl FromStr for RemoteUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORMS: &str = "expected redis://HOST[:PORT][/DB], rediss://… or s3://BUCKET[/PREFIX]";
        let url = Url::parse(text).map_err(|error| format!("{error}; {FORMS}"))?;
        // An unescaped `/`, `?` or `#` in a password pushes the rest of it out of the part that is hidden.
        let stray_at =
            [Some(url.path()), url.query(), url.fragment()].into_iter().flatten().any(|part| part.contains('@'));
        match url.scheme() {
            _ if stray_at => Err("special characters in a password must be percent-encoded".to_owned()),
            "s3" if !url.username().is_empty() || url.password().is_some() => {
                Err("S3 takes its credentials from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, not from the URL"
                    .to_owned())
            }
            "redis" | "rediss" | "s3" if url.has_host() => Ok(Self(url)),
            _ => Err(FORMS.to_owned()),
        }
    }
}

impl fmt::Display for RemoteUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.0.scheme(), &self.0[url::Position::BeforeHost..url::Position::AfterPath])
    }
}

impl fmt::Debug for RemoteUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub struct RemoteStore {
    url: RemoteUrl,
    client: Client,
    /// Always there, until it is shut down on drop.
    runtime: Option<Runtime>,
}

enum Client {
    Redis(Box<Redis>),
    S3(S3),
}

/// Runs `$call` on whichever client the store has, within `$deadline`.
macro_rules! call {
    ($store:expr, $deadline:expr, |$client:ident| $call:expr) => {
        $store.within($deadline, async {
            match &$store.client {
                Client::Redis($client) => $call.await.map_err(io::Error::other),
                Client::S3($client) => $call.await,
            }
        })
    };
}

impl RemoteStore {
    /// Checks the settings. It does not connect: a store that is down at the start is only a miss.
    pub fn new(url: RemoteUrl) -> io::Result<Self> {
        let client = if url.0.scheme() == "s3" {
            Client::S3(S3::new(&url.0)?)
        } else {
            Client::Redis(Redis::new(&url.0)?.into())
        };
        let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        Ok(Self { url, client, runtime: Some(runtime) })
    }

    fn within<T>(&self, deadline: Duration, call: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let runtime = self.runtime.as_ref().expect("the runtime lives as long as the store");
        let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {deadline:.1?}"));
        runtime.block_on(async { tokio::time::timeout(deadline, call).await }).map_err(timed_out)?
    }
}

fn deadline(bytes: usize) -> Duration {
    PATIENCE + Duration::from_secs_f64(bytes as f64 / SLOWEST_RATE)
}

impl Store for RemoteStore {
    fn get(&self, name: &str, into: &mut [u8]) -> io::Result<Option<usize>> {
        call!(self, deadline(into.len()), |client| client.get(name, into))
    }

    fn put(&self, name: &str, bytes: &[u8], _last_used: SystemTime) -> io::Result<()> {
        call!(self, deadline(bytes.len()), |client| client.put(name, bytes))
    }

    fn remove_matching(&self, prefixes: &BTreeSet<&str>, filter: NameFilter) -> io::Result<usize> {
        if prefixes.is_empty() {
            return Ok(0);
        }
        // A store that hangs is found out in seconds, not after the time that a large one may take to empty.
        self.get(&"0".repeat(super::NAME_LENGTH), &mut [])?;
        call!(self, CLEAR_TIMEOUT, |client| client.remove_matching(prefixes, filter))
    }
}

impl Drop for RemoteStore {
    fn drop(&mut self) {
        // Does not wait for a name look-up that hangs.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl fmt::Display for RemoteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::RemoteUrl;

    #[test]
    fn credentials_show_neither_in_an_address_nor_in_a_refusal() {
        let url: RemoteUrl = "redis://user:hunter2@cache:6380/3?password=hunter2".parse().unwrap();
        assert_eq!(format!("{url} {url:?}"), "redis://cache:6380/3 redis://cache:6380/3");
        for wrong in [
            "redis://:hunter2@",
            "http://:hunter2@host",
            "s3://id:hunter2@bucket",
            "redis://user:12/hunter2@host",
            "hunter2",
        ] {
            assert!(!wrong.parse::<RemoteUrl>().unwrap_err().contains("hunter2"));
        }
    }
}
