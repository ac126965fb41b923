//! vLLM's KV events over ZMQ, from which a router learns which replica holds which prefix.

use std::io;
use std::net::Ipv4Addr;
use std::time::UNIX_EPOCH;

use rekindle_engine::{Change, Engine, Key, PAGE_TOKENS};
use serde_json::{Value, json};
use zeromq::{Endpoint, Host, PubSocket, Socket, SocketSend, ZmqMessage};

/// vLLM's name for the device tier, whatever the device.
const MEDIUM: &str = "GPU";

/// A bound PUB socket.
pub struct KvEvents {
    socket: PubSocket,
    endpoint: String,
}

impl KvEvents {
    /// `address` is such as `tcp://127.0.0.1:5557` or `tcp://*:5557`.
    pub async fn bind(address: &str) -> io::Result<Self> {
        let (host, port) = parse_address(address)?;
        let (is_private, mut socket) = (is_loopback(&host), PubSocket::new());
        let endpoint = socket.bind(&Endpoint::Tcp(host, port).to_string()).await.map_err(io::Error::other)?.to_string();
        if !is_private {
            tracing::warn!("anyone who can reach {endpoint} can read the prompts in the KV events; keep it private");
        }
        Ok(Self { socket, endpoint })
    }

    /// Where it is bound, with the port that it got.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// Publishes the changes in `engine`'s device tier for as long as it runs.
    pub fn publish(mut self, engine: &Engine, topic: String) -> rekindle_engine::Result<()> {
        let changes = engine.watch_pages()?;
        tokio::spawn(async move {
            for number in 0u64.. {
                let Ok(first) = changes.recv_async().await else { return };
                let events: Vec<Value> = [first].into_iter().chain(changes.drain()).map(event).collect();
                let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
                let batch = rmp_serde::to_vec(&json!([now, events, 0])).expect("JSON values have a msgpack form");
                let mut message = ZmqMessage::from(topic.as_str());
                message.push_back(number.to_be_bytes().to_vec().into());
                message.push_back(batch.into());
                if let Err(error) = self.socket.send(message).await {
                    tracing::warn!("a KV event was not sent: {error}");
                }
            }
        });
        Ok(())
    }
}

/// Reads a TCP address as libzmq does, where `*` stands for every interface or for a free port. The `zeromq` crate
/// knows neither wildcard, and panics on other transports.
fn parse_address(address: &str) -> io::Result<(Host, u16)> {
    let parse = || {
        let (host, port) = address.strip_prefix("tcp://")?.rsplit_once(':')?;
        let host = if host == "*" { Host::Ipv4(Ipv4Addr::UNSPECIFIED) } else { host.parse().ok()? };
        Some((host, if port == "*" { 0 } else { port.parse().ok()? }))
    };
    parse().ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "the address must have the form tcp://HOST:PORT"))
}

fn is_loopback(host: &Host) -> bool {
    match host {
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
        Host::Domain(name) => name == "localhost",
    }
}

fn event(change: Change) -> Value {
    match change {
        Change::Stored { key, parent, tokens } => json!({
            "type": "BlockStored",
            "block_hashes": [key.short()],
            "parent_block_hash": parent.map(Key::short),
            "token_ids": tokens,
            "block_size": PAGE_TOKENS,
            "lora_id": null,
            "medium": MEDIUM,
            "lora_name": null,
        }),
        Change::Removed(key) => json!({ "type": "BlockRemoved", "block_hashes": [key.short()], "medium": MEDIUM }),
        Change::Cleared => json!({ "type": "AllBlocksCleared" }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_libzmq_reads_them() {
        for (address, expected, is_private) in [
            ("tcp://*:5557", "tcp://0.0.0.0:5557", false),
            ("tcp://*:*", "tcp://0.0.0.0:0", false),
            ("tcp://[::]:5557", "tcp://[::]:5557", false),
            ("tcp://replica-1:5557", "tcp://replica-1:5557", false),
            ("tcp://127.0.0.1:*", "tcp://127.0.0.1:0", true),
            ("tcp://[::1]:5557", "tcp://[::1]:5557", true),
            ("tcp://localhost:5557", "tcp://localhost:5557", true),
        ] {
            let (host, port) = parse_address(address).unwrap();
            assert_eq!(is_loopback(&host), is_private, "{address}");
            assert_eq!(Endpoint::Tcp(host, port).to_string(), expected);
        }
    }

    #[test]
    fn other_addresses_are_refused_with_the_right_form() {
        for address in ["", "*:5557", "tcp://*", "tcp://:5557", "tcp://*:65536", "ipc://events", "inproc://events"] {
            assert!(parse_address(address).unwrap_err().to_string().contains("tcp://HOST:PORT"), "{address}");
        }
    }
}
