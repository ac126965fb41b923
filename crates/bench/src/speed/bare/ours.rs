//! Rekindle's side of each workload. A run whose output or counters are wrong is an error, never a time.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rekindle_engine::{Completion, Drafting, Engine, Event, Request, Stream};

use super::workload::Workload;
use crate::method::{Output, Timer, complete_all, empty_cache};
use crate::text::Passages;

pub(super) struct Ours<'a> {
    engine: &'a Engine,
    passages: &'a Passages,
    /// What each passage gives alone, by the lengths of the prompt and the reply.
    alone: BTreeMap<(usize, (usize, usize)), Output>,
    /// The most pages that have held KV at once, whether in use or merely cached.
    pub pages_touched: usize,
    /// Replies that were compared with the same request alone.
    pub replies_checked: usize,
}

impl<'a> Ours<'a> {
    pub fn new(engine: &'a Engine, passages: &'a Passages) -> Self {
        Self { engine, passages, alone: BTreeMap::new(), pages_touched: 0, replies_checked: 0 }
    }

    /// Warms up, and does whatever else is not to be timed.
    pub fn prepare(&mut self, workload: Workload) -> Result<Timer<'_>> {
        match workload {
            Workload::Prefill { .. } => {
                self.run_together(workload.warm_up(self.engine.model()))?;
                Ok(Box::new(move || self.prefill(workload)))
            }
            Workload::Decode { .. } => {
                self.prepare_to_decode(workload)?;
                Ok(Box::new(move || self.decode(workload)))
            }
        }
    }

    /// Streams take turns among the prompts, so that fewer requests need running alone. Their salts keep their KV apart.
    fn request(&self, workload: Workload, stream: usize) -> Request {
        let (prompt, reply) = workload.lengths();
        Request {
            max_tokens: Some(reply),
            ignore_eos: true,
            logprobs: Some(0),
            drafting: Drafting::Off,
            cache_salt: Some(stream.to_string()),
            ..Request::new(self.passages.prompt(stream, prompt))
        }
    }

    fn prefill(&mut self, workload: Workload) -> Result<Duration> {
        empty_cache(self.engine)?;
        let request = self.request(workload, 0);
        let start = Instant::now();
        let completion = self.engine.submit(request)?.wait()?;
        let elapsed = start.elapsed();
        let cached = completion.finish.cached_tokens;
        ensure!(cached == 0, "the prompt was to be read cold, but {cached} of its tokens were cached");
        self.count_pages();
        self.check(workload, 0, &completion)?;
        Ok(elapsed)
    }

    fn prepare_to_decode(&mut self, workload: Workload) -> Result<()> {
        let read = |stream| Request { max_tokens: Some(0), ..self.request(workload, stream) };
        complete_all(self.engine, (0..workload.streams()).map(read))?;
        // A single stream is alone anyway, so its first timed reply serves.
        for stream in 0..workload.streams().min(self.passages.count()) {
            if workload.streams() > 1 && !self.alone.contains_key(&(stream, workload.lengths())) {
                let completion = self.engine.submit(self.request(workload, stream))?.wait()?;
                self.check(workload, stream, &completion)?;
            }
        }
        self.run_together(workload.warm_up(self.engine.model())).map(drop)
    }

    /// With their prompts cached, all streams get their first token in one step. The steps after it are timed.
    fn decode(&mut self, workload: Workload) -> Result<Duration> {
        let (prompt, reply) = workload.lengths();
        let before = self.engine.stats().steps;
        let completions = self.run_together(workload)?;
        let steps = self.engine.stats().steps - before;
        ensure!(steps == reply as u64, "the streams were to decode together in {reply} steps, but took {steps}");
        for (stream, completion) in completions.iter().enumerate() {
            let (cached, depth) = (completion.finish.cached_tokens, prompt - 1);
            ensure!(cached == depth, "a stream was to start with {depth} tokens cached, but had {cached}");
            self.check(workload, stream, completion)?;
        }
        Ok(completions[0].finish.total - completions[0].finish.first_token)
    }

    fn run_together(&mut self, workload: Workload) -> Result<Vec<Completion>> {
        let requests = (0..workload.streams()).map(|stream| self.request(workload, stream)).collect();
        let streams = self.engine.submit_all(requests)?;
        streams.into_iter().map(|stream| self.gather(stream)).collect()
    }

    /// Like [`Stream::wait`], but counts pages on the way, because those that repeat cached ones are freed at the end.
    fn gather(&mut self, stream: Stream) -> Result<Completion> {
        let mut tokens = Vec::new();
        for event in stream {
            self.count_pages();
            match event? {
                Event::Token(token) => tokens.push(token),
                Event::Finished(finish) => return Ok(Completion { prompt_logprobs: Vec::new(), tokens, finish }),
                Event::Prefill(_) | Event::PromptLogprobs(_) => {}
            }
        }
        bail!("a stream ended before its reply did")
    }

    /// The first reply to a request must have run alone. It is what later ones are compared with.
    fn check(&mut self, workload: Workload, stream: usize, completion: &Completion) -> Result<()> {
        let (generated, (_, reply)) = (completion.tokens.len(), workload.lengths());
        ensure!(generated == reply, "stream {stream} has {generated} tokens instead of {reply}");
        let output = Output::new(&completion.tokens);
        match self.alone.entry((stream % self.passages.count(), workload.lengths())) {
            Entry::Vacant(alone) => _ = alone.insert(output),
            Entry::Occupied(alone) => {
                if let Some(difference) = alone.get().difference(&output) {
                    bail!("stream {stream} differs from the same request alone: {difference}");
                }
                self.replies_checked += 1;
            }
        }
        Ok(())
    }

    fn count_pages(&mut self) {
        let pages = self.engine.stats().pages;
        self.pages_touched = self.pages_touched.max(pages.held + pages.idle);
    }
}
