//! What the user types or pipes in.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, ensure};
use client::terminal::{Stream, Style};
use nix::libc::O_NONBLOCK;
use tokio::sync::mpsc;

/// An argument's text, or for `-` all of stdin.
pub fn text_of(argument: String) -> anyhow::Result<String> {
    let mut text = argument;
    if text == "-" {
        text.clear();
        std::io::stdin().read_to_string(&mut text).context("could not read stdin as UTF-8 text")?;
        text.truncate(text.trim_end().len());
    }
    ensure!(!text.trim().is_empty(), "the text is empty; give some, or - to read it from stdin");
    Ok(text)
}

/// Reads a line only when one is wanted, so that a job in the background is not stopped for reading.
pub struct Keyboard {
    pub is_terminal: bool,
    wanted: std::sync::mpsc::Sender<()>,
    is_reading: bool,
    lines: mpsc::UnboundedReceiver<std::io::Result<String>>,
}

impl Keyboard {
    pub fn new() -> Keyboard {
        let (wanted, requests) = std::sync::mpsc::channel();
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            for ((), line) in requests.into_iter().zip(std::iter::from_fn(|| std::io::stdin().lines().next()))
            {
                let _ = sender.send(line);
            }
        });
        Keyboard { is_terminal: std::io::stdin().is_terminal(), wanted, is_reading: false, lines }
    }

    pub fn prompt(&self, words: &str) {
        if self.is_terminal {
            Stream::Err.prompt(&[Style::Bold.of(words)]);
        }
    }

    /// `None` at the end of the input. No line is lost if this is dropped half way.
    pub async fn line(&mut self) -> anyhow::Result<Option<String>> {
        if !std::mem::replace(&mut self.is_reading, true) {
            let _ = self.wanted.send(());
        }
        let line = self.lines.recv().await;
        self.is_reading = false;
        line.transpose().context("could not read stdin as UTF-8 text")
    }

    /// What was typed before a request was shown must not settle it.
    pub fn forget_typing(&mut self) {
        if !self.is_terminal {
            return;
        }
        // Opened anew, since stdin itself must go on blocking, for the shell too.
        if let Ok(mut terminal) = File::options().read(true).custom_flags(O_NONBLOCK).open("/dev/tty") {
            let _ = std::io::copy(&mut terminal, &mut std::io::sink());
        }
        self.is_reading &= self.lines.try_recv().is_err();
    }
}
