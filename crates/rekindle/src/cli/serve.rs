//! `rekindle serve`

use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use rekindle_server::{Config, KvEvents, Server};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::decide::DecisionArgs;
use super::model_args::ModelArgs;
use super::wrong_call::WrongCall;
use super::{stderr, values};

/// Serve the model over HTTP, with a web page, OpenAI's API and TypeSafe's System One
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rekindle serve -m HuggingFaceTB/SmolLM2-360M-Instruct --port 8000")]
pub struct Args {
    /// The address to listen on; 0.0.0.0 opens the server to other machines
    #[arg(long, env = "REKINDLE_HOST", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, env = "REKINDLE_PORT", default_value_t = 8000)]
    port: u16,
    /// The key that every route but /health and the page asks for
    #[arg(long, env = "REKINDLE_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// Let pages from this origin call the server, such as http://localhost:3000, or * for all; may be repeated
    #[arg(long, env = "REKINDLE_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    allow_origin: Vec<String>,
    /// Answer to this host name too, on loopback with no key, as behind a proxy; may be repeated
    #[arg(long, env = "REKINDLE_ALLOW_HOST", value_name = "NAME", value_delimiter = ',', value_parser = host_name)]
    allow_host: Vec<String>,
    /// The name that replies and metrics give the model [default: its own]
    #[arg(long, env = "REKINDLE_SERVED_MODEL_NAME", value_name = "NAME")]
    served_model_name: Option<String>,
    /// Where the sampling settings come from that a request leaves out
    #[arg(long, env = "REKINDLE_GENERATION_CONFIG", value_name = "SOURCE", default_value = "auto")]
    generation_config: GenerationConfig,
    /// The largest request body
    #[arg(long, env = "REKINDLE_MAX_BODY", value_name = "SIZE")]
    #[arg(value_parser = values::size, default_value_t = ByteSize(Config::default().max_body_bytes as u64))]
    max_body: ByteSize,
    /// Close a connection that has not sent the headers of its first or next request after this long
    #[arg(long, env = "REKINDLE_HEADER_TIMEOUT", value_name = "SECONDS")]
    #[arg(default_value_t = Config::default().header_timeout.as_secs())]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400))]
    header_timeout: u64,
    /// Close a connection, and cancel its request, if the client has read nothing of its response for this long,
    /// or for a tenth of it while the server is crowded
    #[arg(long, env = "REKINDLE_SEND_TIMEOUT", value_name = "SECONDS")]
    #[arg(default_value_t = Config::default().send_timeout.as_secs())]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400))]
    send_timeout: u64,
    /// The most replies that may be running or waiting; further requests get status 429
    #[arg(long, env = "REKINDLE_MAX_QUEUE", value_name = "N", default_value_t = Config::default().max_queue)]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::from(1..=1_000_000))]
    max_queue: usize,
    /// Where named contexts are stored [default: rekindle/contexts in the user's data folder]
    #[arg(long, env = "REKINDLE_CONTEXT_DIR", value_name = "DIR")]
    context_dir: Option<PathBuf>,
    /// The most that named contexts may take there; further ones are refused
    #[arg(long, env = "REKINDLE_CONTEXT_STORAGE", value_name = "SIZE")]
    #[arg(value_parser = values::size, default_value = "16GiB")]
    context_storage: ByteSize,
    /// The most memory that stored responses may take, for previous_response_id; the oldest are evicted, and 0 stores none
    #[arg(long, env = "REKINDLE_RESPONSE_STORAGE", value_name = "SIZE")]
    #[arg(value_parser = values::size, default_value_t = ByteSize(Config::default().response_bytes as u64))]
    response_storage: ByteSize,
    /// Publish vLLM's KV events for a router at this ZMQ address, such as tcp://127.0.0.1:5557; they carry prompts
    #[arg(long, env = "REKINDLE_KV_EVENTS", value_name = "ADDRESS")]
    kv_events: Option<String>,
    /// The topic of the KV events
    #[arg(long, env = "REKINDLE_KV_EVENTS_TOPIC", value_name = "TOPIC", requires = "kv_events")]
    kv_events_topic: Option<String>,
    #[command(flatten)]
    decisions: DecisionArgs,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum GenerationConfig {
    /// The model's generation_config.json or GGUF file
    Auto,
    /// OpenAI's defaults: temperature 1, and no filter or penalty
    #[value(alias = "vllm")]
    None,
}

fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/');
    let is_origin = origin.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']));
    if is_origin || origin == "*" {
        Ok(origin.to_owned())
    } else {
        Err("give a scheme and a host, such as https://app.example, or *")
    }
}

fn host_name(text: &str) -> Result<String, &'static str> {
    if text.contains([':', '/', '*']) {
        Err("give one name with no scheme or port, such as llm.example")
    } else {
        Ok(text.trim().to_owned())
    }
}

/// Not left to clap, whose message would print the key.
fn check_key(key: Option<&str>) -> Result<(), WrongCall> {
    match key {
        Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(WrongCall("--api-key must be ASCII with no spaces, and not empty".into()))
        }
        // Unlike other empty variables, this may be a secret that failed to arrive.
        None if std::env::var_os("REKINDLE_API_KEY").is_some() => {
            Err(WrongCall("REKINDLE_API_KEY is empty, which would let anyone in; fill it or unset it".into()))
        }
        _ => Ok(()),
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    check_key(args.api_key.as_deref())?;
    let listener = TcpListener::bind((args.host.as_str(), args.port))
        .with_context(|| format!("cannot listen on {}:{}; choose another --host or --port", args.host, args.port))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    if args.api_key.is_none() && !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach {address} can use the model; set --api-key to prevent that");
    }

    let context_dir = args.context_dir.or_else(|| Some(dirs::data_dir()?.join("rekindle/contexts")));
    let context_dir = context_dir.context("this user has no data folder; give --context-dir")?;
    let no_contexts =
        format!("cannot read the named contexts in {}; give another --context-dir", context_dir.display());

    let runtime = tokio::runtime::Runtime::new()?;
    let bind_events = |address: String| {
        let way_out =
            format!("cannot publish on {address}; give --kv-events a free address such as tcp://127.0.0.1:5557");
        runtime.block_on(KvEvents::bind(&address)).context(way_out)
    };
    let events = args.kv_events.map(bind_events).transpose()?;

    let calibration = args.decisions.calibration()?;
    let model = args.model.load_decider(&args.model.options())?;
    tracing::info!("{} on {}", model.name(), model.runs_on());
    let config = Config {
        model_name: args.served_model_name,
        api_key: args.api_key,
        allowed_origins: args.allow_origin,
        allowed_hosts: args.allow_host,
        max_body_bytes: args.max_body.as_u64() as usize,
        header_timeout: Duration::from_secs(args.header_timeout),
        send_timeout: Duration::from_secs(args.send_timeout),
        max_queue: args.max_queue,
        context_bytes: args.context_storage.as_u64(),
        context_dir,
        response_bytes: args.response_storage.as_u64() as usize,
        uses_generation_config: args.generation_config == GenerationConfig::Auto,
        calibration,
        converter: Some(std::env::current_exe()?),
        rotations: args.decisions.rotations,
    };
    runtime.block_on(async {
        if let Some(events) = events {
            tracing::info!("KV events on {}", events.endpoint());
            let engine = model.engine().context("a decision encoder keeps no KV; leave out --kv-events")?;
            events.publish(engine, args.kv_events_topic.unwrap_or_default())?;
        }
        let server = Server::new(model, config).context(no_contexts)?;
        let (signals, listener) = (StopSignals::listen()?, tokio::net::TcpListener::from_std(listener)?);
        tracing::info!("listening on http://{address}");
        stderr::stop_blocking()?;
        Ok(server.run(listener, signals.first()).await?)
    })
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    fn listen() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// Waits for a signal. A second one ends the process.
    async fn first(mut self) {
        self.next().await;
        tracing::info!("letting running requests finish; signal again to stop at once");
        tokio::spawn(async move {
            self.next().await;
            tracing::error!("stopped before the running requests had finished");
            stderr::flush_queue();
            std::process::exit(1);
        });
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
