//! Runs one work's cases on one server. A run whose replies or counts are wrong is an error, never a time.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rekindle_engine::PAGE_TOKENS;
use reqwest::Method;
use serde_json::{Value, json};

use super::prompts::{Prompt, Prompts};
use super::request::{Reply, Request};
use super::work::{Case, Clock, Work};
use crate::http::{self, Client, with};
use crate::metrics::Metrics;
use crate::process::Child;

/// Random prompts can start alike for so many tokens.
const CHANCE_HITS: usize = 8;
/// A server may cache only whole blocks, or resume only from a snapshot near the end.
const CACHE_SLACK: usize = PAGE_TOKENS;
/// A brief warm-up has at most so many new tokens in each prompt and in each reply.
const BRIEF_TOKENS: usize = 4;

/// A server, and what sets it apart from the others.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub name: &'a str,
    pub client: &'a Client,
    pub role: Role<'a>,
    /// If the benchmark started it.
    pub process: Option<&'a Child>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role<'a> {
    Rekindle,
    /// One that the benchmark started, and that may save slots in this folder.
    LlamaServer {
        slot_folder: &'a Path,
    },
    Other,
}

pub(super) struct Runner<'a> {
    pub target: Target<'a>,
    work: &'a Work,
    prompts: &'a Prompts,
    /// One for each case.
    pub records: Vec<Record>,
}

/// The timed runs of one case.
#[derive(Clone, Default)]
pub(super) struct Record {
    pub ms: Vec<f64>,
    /// Whether a peer computed tokens again that it had been given before.
    pub missed_cache: bool,
    /// These two are kept for Rekindle. The texts are those of one stream of each run.
    pub drafted_tokens: f64,
    texts: Vec<String>,
}

impl<'a> Runner<'a> {
    /// Has the server read the document, and warms it up.
    pub fn prepare(target: Target<'a>, work: &'a Work, prompts: &'a Prompts, on_gpu: bool) -> Result<Self> {
        let runner = Self { target, work, prompts, records: vec![Record::default(); work.cases.len()] };
        work.with_document().map(|case| runner.read_document(case)).transpose()?;
        for case in runner.cases().map(|index| &work.cases[index]) {
            // A GPU loads and plans kernels for each new shape of step. llama-server has met its shapes of decoding
            // after a few tokens, and a CPU needs only a little of both.
            let decodes_whole = on_gpu && !matches!(target.role, Role::LlamaServer { .. });
            let prompt = if on_gpu { case.prompt } else { case.prompt.min(BRIEF_TOKENS) };
            let tokens = if decodes_whole { case.tokens } else { case.tokens.min(BRIEF_TOKENS) };
            let warm_up = Case { prompt, tokens, ..case.clone() };
            runner.send_all(&warm_up, &prompts.of_run(&warm_up, 0), warm_up.reply())?;
        }
        runner.settle();
        Ok(runner)
    }

    /// The indices of the cases that this server runs. llama-server would keep a shared document among the KV of the
    /// streams without one, which would slow those.
    fn cases(&self) -> impl Iterator<Item = usize> {
        let only_shared = self.work.shares_document() && matches!(self.target.role, Role::LlamaServer { .. });
        self.work.cases.iter().enumerate().filter(move |(_, case)| case.shared || !only_shared).map(|(index, _)| index)
    }

    /// Lets the server finish its writes to the lower tiers, which would otherwise slow whoever is timed next.
    fn settle(&self) {
        self.target.process.into_iter().for_each(Child::wait_until_idle);
    }

    fn read_document(&self, case: &Case) -> Result<()> {
        let (client, document) = (self.target.client, self.prompts.document(case.document));
        let read = |stream| Request::new(client, &document, 1, &self.placement(case, stream)).send().map(drop);
        let copies = if case.shared { 1 } else { case.streams };
        match self.target.role {
            Role::LlamaServer { slot_folder } if copies > 1 => {
                read(0).and_then(|()| copy_first_slot(client, copies, slot_folder))
            }
            _ => (0..copies).try_for_each(read),
        }
    }

    /// Runs each case once, and returns the sum of their times. Every other block has them backwards.
    pub fn run(&mut self, repetitions: usize) -> Result<Duration> {
        let mut order = Vec::from_iter(self.cases());
        let earlier_runs = self.records[order[0]].ms.len();
        if earlier_runs / repetitions % 2 == 1 || self.work.always_runs_backwards() {
            order.reverse();
        }
        let name = self.target.name;
        let run = |index| self.run_case(index, earlier_runs + 1).with_context(|| format!("on {name}"));
        order.into_iter().map(run).sum()
    }

    fn run_case(&mut self, index: usize, run: usize) -> Result<Duration> {
        let case = &self.work.cases[index];
        let prompts = self.prompts.of_run(case, run);
        if case.clock == Clock::Decoding {
            self.send_all(case, &prompts, 1)?;
        }
        let drafted_before = self.drafted_tokens()?;
        let replies = self.send_all(case, &prompts, case.reply())?;
        let (time, drafted) = (time(case.clock, &replies), self.drafted_tokens()? - drafted_before);
        let missed_cache = self.missed_cache(case, &replies)?;
        self.settle();

        let record = &mut self.records[index];
        record.ms.push(1e3 * time.as_secs_f64());
        record.missed_cache |= missed_cache;
        record.drafted_tokens += drafted;
        record.texts.push(replies[run % replies.len()].text.clone());
        Ok(time)
    }

    /// A prompt that should have been cold is an error, and so is a miss of Rekindle's.
    fn missed_cache(&self, case: &Case, replies: &[Reply]) -> Result<bool> {
        let (mut missed, is_peer) = (false, self.target.role != Role::Rekindle);
        for reply in replies {
            let Some(cached) = reply.cached_tokens else { continue };
            let expected = if case.clock == Clock::Decoding { reply.prompt_tokens } else { case.document };
            let counts = || format!("a prompt was to have {expected} tokens cached, but had {cached}");
            ensure!(cached <= expected + CHANCE_HITS, counts());
            // A peer that reads short prompts again is within the slack, but still loses time by it.
            missed |= cached + CACHE_SLACK < expected || (cached == 0 && expected > 0 && is_peer);
            ensure!(!missed || is_peer, "{}; ask for less, or raise --cache-device", counts());
        }
        Ok(missed)
    }

    /// Sends one request of each run again, alone. Returns how many there were, all of which gave the same text.
    pub fn check_alone(&self) -> Result<usize> {
        for (case, record) in self.work.cases.iter().zip(&self.records) {
            for (run, text) in (1..).zip(&record.texts) {
                let prompts = self.prompts.of_run(case, run);
                let index = run % prompts.len();
                let alone = self.request(case, index, &prompts[index], case.reply()).send()?.text;
                ensure!(*text == alone, "{} wrote {text:?}, but the same request alone wrote {alone:?}", case.name);
            }
        }
        Ok(self.records.iter().map(|record| record.texts.len()).sum())
    }

    fn send_all(&self, case: &Case, prompts: &[Prompt], reply: usize) -> Result<Vec<Reply>> {
        // llama-server shares KV only among the replies to one prompt. Separate requests would each need a copy of it.
        if case.shared && matches!(self.target.role, Role::LlamaServer { .. }) {
            let fields = with(&self.fields(case, 0, &prompts[0]), json!({ "n": case.streams }));
            return Ok(vec![Request::new(self.target.client, &prompts[0].tokens, reply, &fields).send()?]);
        }
        let requests = prompts.iter().enumerate().map(|(index, prompt)| self.request(case, index, prompt, reply));
        let requests = Vec::from_iter(requests);
        match case.clock {
            Clock::FirstToken => requests.into_iter().map(Request::send).collect(),
            Clock::Decoding | Clock::Whole => http::at_once(requests, Request::send),
        }
    }

    /// The request of this `index` in a run.
    fn request(&self, case: &Case, index: usize, prompt: &Prompt, reply: usize) -> Request {
        Request::new(self.target.client, &prompt.tokens, reply, &self.fields(case, index, prompt))
    }

    fn fields(&self, case: &Case, index: usize, prompt: &Prompt) -> Value {
        let sampling = with(&json!(case.sampler), json!({ "seed": prompt.seed }));
        with(&sampling, self.placement(case, index % case.streams))
    }

    /// The fields that say which KV a stream may reuse. Salts keep the copies of a document apart.
    fn placement(&self, case: &Case, stream: usize) -> Value {
        match self.target.role {
            Role::LlamaServer { .. } => json!({ "id_slot": stream }),
            _ if case.document > 0 && !case.shared => json!({ "cache_salt": format!("stream {stream}") }),
            _ => json!({}),
        }
    }

    /// So far. They are not asked of a peer.
    fn drafted_tokens(&self) -> Result<f64> {
        if self.target.role != Role::Rekindle {
            return Ok(0.0);
        }
        let accepted = Metrics::fetch(self.target.client)?.sum("vllm:spec_decode_num_accepted_tokens_total", None);
        accepted.context("the server does not count its accepted drafts")
    }
}

/// Gives llama-server's first `count` slots the KV of slot 0, in far less time than reading its prompt in each.
fn copy_first_slot(client: &Client, count: usize, slot_folder: &Path) -> Result<()> {
    const FILE: &str = "slot.bin";
    let act = |slot: usize, action: &str| {
        let request = client.request(Method::POST, &format!("/slots/{slot}?action={action}"));
        http::answer::<Value>(request.json(&json!({ "filename": FILE }))).map(drop)
    };
    let copied = act(0, "save").and_then(|()| (1..count).try_for_each(|slot| act(slot, "restore")));
    // Writing it out to the disk would slow the timed runs. It is missing only if saving failed.
    let _ = fs::remove_file(slot_folder.join(FILE));
    copied
}

/// There is at least one reply.
fn time(clock: Clock, replies: &[Reply]) -> Duration {
    let end = replies.iter().map(|reply| reply.last_token).max();
    let start = match clock {
        Clock::FirstToken => {
            return replies.iter().map(|reply| reply.first_token - reply.sent).sum::<Duration>() / replies.len() as u32;
        }
        Clock::Decoding => replies.iter().map(|reply| reply.first_token).min(),
        Clock::Whole => replies.iter().map(|reply| reply.sent).min(),
    };
    start.zip(end).map(|(start, end)| end - start).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn each_clock_starts_where_it_says() {
        let origin = Instant::now();
        let replies = [[1, 5, 20], [2, 4, 30]].map(|seconds| {
            let [sent, first_token, last_token] = seconds.map(|seconds| origin + Duration::from_secs(seconds));
            Reply { sent, first_token, last_token, text: String::new(), prompt_tokens: 0, cached_tokens: None }
        });
        let times = [Clock::FirstToken, Clock::Decoding, Clock::Whole].map(|clock| time(clock, &replies).as_secs());
        assert_eq!(times, [3, 26, 29]);
    }
}
