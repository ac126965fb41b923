//! The limit on replies that are running or waiting.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{ApiError, Result};

/// The most replies that one request may ask for: `n` times its prompts.
const MAX_REPLIES: usize = 256;
/// A few wide requests can fill the queue, and must not lock everyone else out. So a request for at most this many
/// replies gets in anyway, as long as the queue has as many places as it asks for, for each request in it.
const NARROW: usize = 16;

#[derive(Clone)]
pub struct Queue {
    length: usize,
    load: Arc<Mutex<Load>>,
}

#[derive(Default)]
struct Load {
    requests: usize,
    replies: usize,
}

/// Places in the queue, held until this is dropped.
pub struct Places {
    request: Arc<CountedRequest>,
    count: usize,
}

/// Counts a request for as long as it holds any place.
struct CountedRequest(Queue);

impl Queue {
    pub fn new(length: usize) -> Self {
        Self { length, load: Arc::default() }
    }

    /// Takes the first place of a request, before any work is spent on it.
    pub fn enter(&self) -> Result<Places> {
        self.load().requests += 1;
        let mut places = Places { request: Arc::new(CountedRequest(self.clone())), count: 0 };
        self.grow(&mut places, 1).map(|()| places)
    }

    pub fn is_empty(&self) -> bool {
        self.load().requests == 0
    }

    pub fn is_half_full(&self) -> bool {
        2 * self.load().replies > self.length
    }

    /// The most places that one request may take.
    pub fn widest(&self) -> usize {
        MAX_REPLIES.min(self.length)
    }

    /// Takes the other places of a request for `n` replies to each of its prompts.
    pub fn widen(&self, places: &mut Places, prompts: usize, n: usize) -> Result<()> {
        let (replies, most) = (prompts.saturating_mul(n), self.widest());
        if replies > most {
            let reason = format!("asks for {replies} replies, but a request may have {most}; split it");
            return Err(ApiError::invalid(if prompts > most { "prompt" } else { "n" }, reason));
        }
        if replies > places.count { self.grow(places, replies) } else { Ok(()) }
    }

    fn grow(&self, places: &mut Places, count: usize) -> Result<()> {
        let mut load = self.load();
        let replies = load.replies + count - places.count;
        let is_let_past_wide_requests = count <= NARROW && count * load.requests <= self.length;
        if replies > self.length && !is_let_past_wide_requests {
            return Err(ApiError::busy(format!("the queue of {} replies is full", self.length)));
        }
        (load.replies, places.count) = (replies, count);
        Ok(())
    }

    fn load(&self) -> MutexGuard<'_, Load> {
        self.load.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Places {
    /// Splits off the place of one reply, which may end before the others.
    pub fn take_one(&mut self) -> Self {
        self.count -= 1;
        Self { request: self.request.clone(), count: 1 }
    }
}

impl Drop for Places {
    fn drop(&mut self) {
        self.request.0.load().replies -= self.count;
    }
}

impl Drop for CountedRequest {
    fn drop(&mut self) {
        self.0.load().requests -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(queue: &Queue, n: usize) -> Option<Places> {
        let mut places = queue.enter().ok()?;
        queue.widen(&mut places, 1, n).ok().map(|()| places)
    }

    #[test]
    fn wide_requests_that_fill_the_queue_keep_out_only_other_wide_ones() {
        let queue = Queue::new(1024);
        let wide = Vec::from_iter(std::iter::from_fn(|| request(&queue, 128)));
        let narrow = Vec::from_iter(std::iter::from_fn(|| request(&queue, NARROW)));
        let single = Vec::from_iter(std::iter::from_fn(|| request(&queue, 1)));
        assert_eq!([wide.len(), narrow.len(), single.len()], [8, 64 - 8, 1024 - 64]);
        drop((wide, narrow, single));
        assert!(queue.is_empty());
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| request(&queue, 1))).len(), 1024);
    }
}
