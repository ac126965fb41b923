//! Ends a connection whose client has stopped reading.
//!
//! TCP shows a reader's progress only in steps of tens of kilobytes, so a slow reader looks stalled for a minute or
//! more. It gets all of the time-out unless other clients are short of what it holds.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use crate::service::Service;

/// A stall is looked at this many times within the time-out. A crowded server ends it at the first look.
const LOOKS: u32 = 10;

pub struct StallGuard {
    stream: TcpStream,
    service: Arc<Service>,
    send_timeout: Duration,
    /// While a write is waiting: the timer of the next look, and the looks so far.
    stall: Option<(Pin<Box<Sleep>>, u32)>,
}

impl StallGuard {
    pub fn new(stream: TcpStream, service: Arc<Service>, send_timeout: Duration) -> Self {
        Self { stream, service, send_timeout, stall: None }
    }

    fn watch(&mut self, context: &mut Context, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if written.is_ready() {
            self.stall = None;
            return written;
        }
        let next_look = || Box::pin(sleep(self.send_timeout / LOOKS));
        let (timer, looks) = self.stall.get_or_insert_with(|| (next_look(), 0));
        loop {
            ready!(timer.as_mut().poll(context));
            *looks += 1;
            if *looks == LOOKS || self.service.is_crowded() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            *timer = next_look();
        }
    }
}

impl AsyncRead for StallGuard {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for StallGuard {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        self.watch(context, written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
