//! Submits an [`Inspection`], and waits for its result.

use std::ops::ControlFlow;

use rekindle_executor::SequenceKv;

use crate::inspection::{Inspection, Weighing};
use crate::worker::Command;
use crate::{Engine, Error, Event, KeyQuery, Request, Result, Stream};

impl Engine {
    /// Reads `prompt`, or finds it cached, for its KV.
    pub fn export_kv(&self, prompt: Vec<u32>, cache_salt: Option<String>) -> Result<Pending<SequenceKv>> {
        self.inspect(prompt, cache_salt, usize::MAX, Inspection::Export)
    }

    /// Reads `prompt` for the weight of each of the query's keys, by full-attention layer, KV head and key.
    ///
    /// # Panics
    /// If the query does not lie within the prompt.
    pub fn weigh_keys(
        &self,
        prompt: Vec<u32>,
        cache_salt: Option<String>,
        query: KeyQuery,
    ) -> Result<Pending<Vec<f32>>> {
        let KeyQuery { first_query, keys, tail } = &query;
        assert!(*first_query < prompt.len() && *tail <= prompt.len() && keys.end <= prompt.len());
        assert!(!keys.is_empty() && keys.start.is_multiple_of(crate::PAGE_TOKENS));
        self.inspect(prompt, cache_salt, query.first_query, |answer| Inspection::Weigh(Weighing::new(query, answer)))
    }

    fn inspect<T>(
        &self,
        prompt: Vec<u32>,
        cache_salt: Option<String>,
        reusable: usize,
        inspection: impl FnOnce(flume::Sender<Result<T>>) -> Inspection,
    ) -> Result<Pending<T>> {
        let (mut sequence, stream) =
            self.prepare(Request { max_tokens: Some(0), cache_salt, ..Request::new(prompt) }, reusable)?;
        let (answer, result) = flume::bounded(1);
        sequence.inspection = Some(inspection(answer));
        sequence.resume_points.likely.insert(sequence.public());
        self.0.worker.send(Command::Submit(vec![sequence]))?;
        Ok(Pending { stream, result })
    }
}

/// An inspection under way. Dropping it cancels it.
pub struct Pending<T> {
    stream: Stream,
    result: flume::Receiver<Result<T>>,
}

impl<T> Pending<T> {
    /// Waits for the result, and tells `progress` how many tokens are read. There is none if `progress` breaks off.
    pub fn wait(mut self, mut progress: impl FnMut(usize) -> ControlFlow<()>) -> Result<Option<T>> {
        for event in &mut self.stream {
            if let Event::Prefill(tokens) = event?
                && progress(tokens).is_break()
            {
                return Ok(None);
            }
        }
        // An export is copied after its stream has ended.
        self.result.recv().map_err(|_| Error::Stopped)?.map(Some)
    }
}
