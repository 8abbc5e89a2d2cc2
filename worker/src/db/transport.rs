//! The byte stream to a server. It is opened here, not by tokio-postgres, so that the relay can keep it
//! once tokio-postgres has logged in.

use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, bail};
use bytes::BytesMut;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};
use tokio_util::either::Either;

use super::tls::{Encryption, Tls};

/// A server that has vanished is noticed after about this long, whether or not we are sending.
const DEAD_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Server {
    /// The name that its certificate must have.
    pub host: String,
    /// A name, an IP address, or the folder of a unix socket.
    pub address: String,
    pub port: u16,
}

impl std::fmt::Display for Server {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} port {}", self.address, self.port)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("TLS failed; check sslmode, sslrootcert and the server's certificate")]
pub struct HandshakeFailed(#[source] io::Error);

trait Encrypted: TlsStream + Send + Sync + Unpin {}
impl<T: TlsStream + Send + Sync + Unpin> Encrypted for T {}

pub struct Transport(Either<Box<dyn Encrypted>, Either<TcpStream, UnixStream>>);

impl Transport {
    pub async fn open(server: &Server, tls: &Tls, encryption: Encryption) -> anyhow::Result<Transport> {
        const ADVICE: &str = "check that it is running, and that DATABASE_URL or PGHOST and PGPORT name it";
        if server.address.starts_with('/') {
            let path = format!("{}/.s.PGSQL.{}", server.address, server.port);
            let socket = UnixStream::connect(path).await.context(ADVICE)?;
            return Ok(Transport(Either::Right(Either::Right(socket))));
        }
        let mut socket = TcpStream::connect((server.address.as_str(), server.port)).await.context(ADVICE)?;
        socket.set_nodelay(true)?;
        let probes = TcpKeepalive::new().with_time(DEAD_AFTER / 2).with_interval(DEAD_AFTER / 6);
        SockRef::from(&socket).set_tcp_keepalive(&probes)?;
        SockRef::from(&socket).set_tcp_user_timeout(Some(DEAD_AFTER))?;

        if encryption != Encryption::Off {
            let mut request = BytesMut::new();
            postgres_protocol::message::frontend::ssl_request(&mut request);
            socket.write_all(&request).await?;
            if socket.read_u8().await? == b'S' {
                let mut maker = tls.connector.clone();
                let connector = MakeTlsConnect::<TcpStream>::make_tls_connect(&mut maker, &server.host)?;
                let stream = connector.connect(socket).await.map_err(HandshakeFailed)?;
                return Ok(Transport(Either::Left(Box::new(stream))));
            } else if encryption == Encryption::Required {
                bail!("the server does not offer TLS; turn ssl on there, or lower sslmode");
            }
        }
        Ok(Transport(Either::Right(Either::Left(socket))))
    }
}

impl TlsStream for Transport {
    fn channel_binding(&self) -> ChannelBinding {
        match &self.0 {
            Either::Left(encrypted) => encrypted.channel_binding(),
            Either::Right(_) => ChannelBinding::none(),
        }
    }
}

impl AsyncRead for Transport {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Transport {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// Tells tokio-postgres that the stream needs no more negotiation.
pub struct AsItIs;

impl<S: TlsStream + Unpin> TlsConnect<S> for AsItIs {
    type Stream = S;
    type Error = io::Error;
    type Future = Ready<io::Result<S>>;

    fn connect(self, stream: S) -> Self::Future {
        ready(Ok(stream))
    }
}

/// A borrowed transport that keeps a copy of what is read from it.
pub struct Overheard<'a> {
    pub transport: &'a mut Transport,
    pub heard: &'a mut Vec<u8>,
}

impl TlsStream for Overheard<'_> {
    fn channel_binding(&self) -> ChannelBinding {
        self.transport.channel_binding()
    }
}

impl AsyncRead for Overheard<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let polled = Pin::new(&mut *self.transport).poll_read(cx, buffer);
        self.heard.extend_from_slice(&buffer.filled()[before..]);
        polled
    }
}

impl AsyncWrite for Overheard<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.transport).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.transport).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.transport).poll_shutdown(cx)
    }
}
