//! The kinds of work that can be asked for, and the sizes that suit each kind of device.

use super::machine::Machine;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    /// The next five, which time the engine inside this process
    Bare,
    Prefill,
    Decode,
    Depth,
    Streams,
    Drafting,
    /// The next six, which go over HTTP to a server that the benchmark starts
    Served,
    FirstToken,
    ServedDepth,
    DeepStreams,
    Sampling,
    Clients,
    Prefix,
}

/// What to time. A size left empty or `None` has a default, which shrinks to fit; one that is given must fit.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    pub kinds: Vec<Kind>,
    pub lengths: Vec<usize>,
    pub depths: Vec<usize>,
    pub streams: Vec<usize>,
    pub deep_streams: Option<usize>,
    pub stream_prompt: Option<usize>,
    pub prefix: Option<usize>,
    /// The tokens that each stream generates while it is timed.
    pub tokens: Option<usize>,
}

impl Plan {
    pub(super) fn has(&self, kind: Kind) -> bool {
        let is_bare = matches!(kind, Kind::Prefill | Kind::Decode | Kind::Depth | Kind::Streams | Kind::Drafting);
        let group = if is_bare { Kind::Bare } else { Kind::Served };
        self.kinds.contains(&kind) || self.kinds.contains(&group)
    }

    /// For this `kind` of work: the sizes that were `asked` for or else the `defaults`, rising.
    pub(super) fn sizes(&self, kind: Kind, asked: &[usize], defaults: &[usize]) -> Vec<usize> {
        if self.has(kind) { rising(asked, defaults) } else { Vec::new() }
    }
}

/// The sizes that were `asked` for, or else the `defaults`, each once.
pub(super) fn rising(asked: &[usize], defaults: &[usize]) -> Vec<usize> {
    let mut sizes = if asked.is_empty() { defaults } else { asked }.to_vec();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

/// The sizes that a plan leaves open.
pub(super) struct Defaults {
    pub tokens: usize,
    pub lengths: [usize; 2],
    pub depth: usize,
    pub streams: &'static [usize],
    pub stream_prompt: usize,
    /// The longest prompt whose first token is timed.
    pub first_token: usize,
    pub deep_streams: usize,
    pub sampled_streams: usize,
    pub clients: usize,
    pub client_prompt: usize,
    pub prefix: usize,
    /// A served stream's own prompt, where its decoding is what matters.
    pub short_prompt: usize,
}

pub(super) const ON_CPU: Defaults = Defaults {
    tokens: 32,
    lengths: [512, 4096],
    depth: 4096,
    streams: &[1, 2, 4, 8, 16, 32, 64],
    stream_prompt: 64,
    first_token: 256,
    deep_streams: 4,
    sampled_streams: 8,
    clients: 16,
    client_prompt: 64,
    prefix: 2048,
    short_prompt: 8,
};

pub(super) const ON_GPU: Defaults = Defaults {
    tokens: 128,
    lengths: [512, 8192],
    depth: 32_768,
    streams: &[8, 32, 64],
    stream_prompt: 64,
    first_token: 3072,
    deep_streams: 8,
    sampled_streams: 8,
    clients: 32,
    client_prompt: 1024,
    prefix: 16_384,
    short_prompt: 64,
};

impl Defaults {
    pub fn of(machine: &Machine) -> &'static Self {
        if machine.is_gpu() { &ON_GPU } else { &ON_CPU }
    }
}
