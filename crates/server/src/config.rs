//! What an operator may set.

use std::path::PathBuf;
use std::time::Duration;

use rekindle_decide::Calibration;

/// The defaults suit a server on loopback.
#[derive(Clone)]
pub struct Config {
    /// The name that replies and metrics give the model. `None` keeps the model's own.
    pub model_name: Option<String>,
    /// The bearer token that every route but `/health` and the page asks for.
    pub api_key: Option<String>,
    /// Origins, such as `https://app.example`, whose pages may call the server. `*` allows all.
    pub allowed_origins: Vec<String>,
    /// Host names that a server on loopback with no key answers to, besides local ones.
    pub allowed_hosts: Vec<String>,
    pub max_body_bytes: usize,
    /// How long a connection may take to send the headers of its first or next request.
    pub header_timeout: Duration,
    /// How long a client may read nothing of a response that is waiting for it. A crowded server allows a tenth.
    pub send_timeout: Duration,
    /// The most replies that may be running or waiting at once.
    pub max_queue: usize,
    /// Where named contexts are stored. The default path is empty, which lists nothing.
    pub context_dir: PathBuf,
    /// The most bytes that they may take. The default is none.
    pub context_bytes: u64,
    /// The most memory that stored responses may take. With 0, none is stored.
    pub response_bytes: usize,
    /// Whether a request that leaves out a sampling setting gets the checkpoint's own, in place of OpenAI's default.
    pub uses_generation_config: bool,
    /// The temperatures of typed decisions.
    pub calibration: Calibration,
    /// Whether a decision averages over orders of the options, unless its request says otherwise.
    pub rotations: bool,
    /// The `rekindle` command, in which uploaded files are converted. Without it they are converted in the server's own
    /// process, under no limit of time or memory.
    pub converter: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            model_name: None,
            api_key: None,
            allowed_origins: Vec::new(),
            allowed_hosts: Vec::new(),
            max_body_bytes: 16 << 20,
            // Longer than the 60 s for which most proxies keep an idle connection, so that they close it first.
            header_timeout: Duration::from_secs(75),
            send_timeout: Duration::from_secs(300),
            max_queue: 1024,
            context_dir: PathBuf::new(),
            context_bytes: 0,
            response_bytes: 256 << 20,
            uses_generation_config: true,
            calibration: Calibration::default(),
            rotations: false,
            converter: None,
        }
    }
}
