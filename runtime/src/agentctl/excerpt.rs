//! The head and the tail of a stream, kept in constant memory.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::AsyncWrite;

const HALF_BYTES: usize = 75_000;

#[derive(Default)]
pub struct Excerpt {
    head: Vec<u8>,
    tail: Vec<u8>,
    total: u64,
}

impl Excerpt {
    pub fn text(&self) -> String {
        let tail = &self.tail[self.tail.len().saturating_sub(HALF_BYTES)..];
        match self.total - (self.head.len() + tail.len()) as u64 {
            0 => as_text(&[&self.head, tail].concat()),
            cut => format!("{}\n[{cut} bytes cut out]\n{}", as_text(&self.head), as_text(tail)),
        }
    }
}

/// Postgres stores neither NUL nor invalid UTF-8.
pub fn as_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace('\0', "\u{FFFD}")
}

impl AsyncWrite for Excerpt {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.total += bytes.len() as u64;
        let (head, tail) = bytes.split_at(bytes.len().min(HALF_BYTES - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend_from_slice(tail);
        if self.tail.len() > 4 * HALF_BYTES {
            let surplus = self.tail.len() - HALF_BYTES;
            self.tail.drain(..surplus);
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
