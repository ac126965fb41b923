//! vLLM's KV events over ZMQ, from which a router learns which replica holds which prefix.

use std::io;
use std::time::UNIX_EPOCH;

use rekindle_engine::{Change, Engine, Key, PAGE_TOKENS};
use serde_json::{Value, json};
use zeromq::{PubSocket, Socket, SocketSend, ZmqMessage};

/// vLLM's name for the device tier, whatever the device.
const MEDIUM: &str = "GPU";

/// A bound PUB socket.
pub struct KvEvents {
    socket: PubSocket,
    endpoint: String,
}

impl KvEvents {
    /// `endpoint` is such as `tcp://127.0.0.1:5557`.
    pub async fn bind(endpoint: &str) -> io::Result<Self> {
        let mut socket = PubSocket::new();
        let endpoint = socket.bind(endpoint).await.map_err(io::Error::other)?.to_string();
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
