//! Entries as strings in Redis or Valkey, which evicts by its own `maxmemory-policy`.

use std::collections::BTreeSet;
use std::io;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, RedisResult, cmd};
use url::Url;

use super::{NameFilter, has_prefix};

const KEY_PREFIX: &str = "rekindle:";

pub(super) struct Redis {
    client: Client,
    /// Connections whose last command went well. One that failed or timed out is never put back.
    idle: (flume::Sender<MultiplexedConnection>, flume::Receiver<MultiplexedConnection>),
}

impl Redis {
    pub fn new(url: &Url) -> io::Result<Self> {
        Ok(Self { client: Client::open(url.as_str()).map_err(io::Error::other)?, idle: flume::unbounded() })
    }

    pub async fn get(&self, name: &str, into: &mut [u8]) -> RedisResult<Option<usize>> {
        // A range, so that a huge value under our name is not fetched whole. A missing key gives no bytes.
        let bytes: Vec<u8> = self.query(cmd("GETRANGE").arg(key(name)).arg(0).arg(into.len())).await?;
        if bytes.len() == into.len() {
            into.copy_from_slice(&bytes);
        }
        Ok((!bytes.is_empty()).then_some(bytes.len()))
    }

    pub async fn put(&self, name: &str, bytes: &[u8]) -> RedisResult<()> {
        self.query(cmd("SET").arg(key(name)).arg(bytes)).await
    }

    /// One scan serves all of the `prefixes`.
    pub async fn remove_matching(&self, prefixes: &BTreeSet<&str>, filter: NameFilter<'_>) -> RedisResult<usize> {
        let (Some(first), Some(last)) = (prefixes.first(), prefixes.last()) else { return Ok(0) };
        let prefix = &first[..first.bytes().zip(last.bytes()).take_while(|(a, b)| a == b).count()];
        let matches = |name: &str| has_prefix(name, prefixes) && filter(name);
        let (mut cursor, mut removed) = (0u64, 0);
        loop {
            let mut keys: Vec<Vec<u8>>;
            (cursor, keys) =
                self.query(cmd("SCAN").arg(cursor).arg("MATCH").arg(key(prefix) + "*").arg("COUNT").arg(1000)).await?;
            keys.retain(|key| {
                str::from_utf8(key).ok().and_then(|key| key.strip_prefix(KEY_PREFIX)).is_some_and(matches)
            });
            if !keys.is_empty() {
                removed += self.query::<usize>(cmd("UNLINK").arg(keys)).await?;
            }
            if cursor == 0 {
                return Ok(removed);
            }
        }
    }

    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        loop {
            let (mut connection, reused) = match self.idle.1.try_recv() {
                Ok(connection) => (connection, true),
                Err(_) => {
                    let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
                    (self.client.get_multiplexed_async_connection_with_config(&config).await?, false)
                }
            };
            match command.query_async(&mut connection).await {
                // The server may have closed it while it was idle.
                Err(error) if reused && error.is_io_error() => {}
                outcome => return outcome.inspect(|_| drop(self.idle.0.send(connection))),
            }
        }
    }
}

fn key(name: &str) -> String {
    format!("{KEY_PREFIX}{name}")
}
