//! A TCP proxy on loopback in front of one test's Postgres, as HAProxy or a sidecar is.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use crate::{DATABASE, Postgres};

const CLOSED: u64 = u64::MAX;

pub struct Proxy {
    /// Connections that were made in an earlier generation are silent.
    generation: Arc<AtomicU64>,
    port: u16,
    url: String,
}

impl Proxy {
    pub fn before(db: &Postgres) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let (port, server) = (listener.local_addr().expect("its address").port(), db.port());
        let generation = Arc::new(AtomicU64::new(0));
        let current = generation.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| current.load(Ordering::SeqCst) != CLOSED)
            {
                if let Ok(far) = TcpStream::connect(("127.0.0.1", server)) {
                    let (near, far, born) = (Arc::new(near), Arc::new(far), current.load(Ordering::SeqCst));
                    for (from, to) in [(near.clone(), far.clone()), (far, near)] {
                        let current = current.clone();
                        thread::spawn(move || forward(&from, &to, || current.load(Ordering::SeqCst) == born));
                    }
                }
            }
        });
        let url = format!("postgres://worker:{}@127.0.0.1:{port}/{DATABASE}", db.worker_password());
        Self { generation, port, url }
    }

    pub fn worker_url(&self) -> &str {
        &self.url
    }

    /// The connections that are open stay open, and carry nothing more. New ones work.
    pub fn silence(&self) {
        self.generation.fetch_add(1, Ordering::SeqCst);
    }
}

fn forward(mut from: &TcpStream, mut to: &TcpStream, is_heard: impl Fn() -> bool) {
    let _ = to.set_nodelay(true);
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if is_heard() && to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    if is_heard() {
        let _ = to.shutdown(Shutdown::Both);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.generation.store(CLOSED, Ordering::SeqCst);
        // Wakes the listener, so that it ends.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
