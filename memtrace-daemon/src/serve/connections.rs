//! Accepts connections, and sees to it that strangers cost the others nothing.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::{Extension, Router};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use memtrace_profile::text::read_saved;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::auth::{Peer, Right};
use super::options::Options;

/// A connection has this long to make a request that is let in.
const PROBATION: Duration = Duration::from_secs(5);
/// With more on probation than this, the oldest is dropped.
const MAX_STRANGERS: usize = 128;
const KEEP_ALIVE: Duration = Duration::from_secs(60);

/// A change asks every connection to finish. It is closed when all have.
pub(super) type Shutdown = watch::Sender<()>;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(super) enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener, Option<TlsAcceptor>),
}

pub(super) fn tls(options: &Options) -> Result<Option<TlsAcceptor>> {
    let (Some(chain), Some(key)) = (&options.tls_cert, &options.tls_key) else { return Ok(None) };
    let read =
        |path: &Path| read_saved(path).with_context(|| format!("cannot read {}", path.display()));
    let chain = CertificateDer::pem_slice_iter(read(chain)?.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|chain| !chain.is_empty())
        .context("the --tls-cert file is not a PEM certificate")?;
    let key = PrivateKeyDer::from_pem_slice(read(key)?.as_bytes())
        .context("the --tls-key file is not a PEM private key")?;
    let provider = CryptoProvider::get_default().context("no cryptography is installed")?;
    let config = ServerConfig::builder_with_provider(Arc::clone(provider))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key);
    let mut config = config.context(
        "cannot use --tls-key with --tls-cert. Check that the key belongs to that certificate",
    )?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Some(Arc::new(config).into()))
}

impl Listener {
    pub(super) fn unix(listener: &std::os::unix::net::UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        UnixListener::from_std(listener.try_clone()?).map(Self::Unix)
    }

    pub(super) fn tcp(
        listener: std::net::TcpListener,
        tls: Option<TlsAcceptor>,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self::Tcp(TcpListener::from_std(listener)?, tls))
    }

    async fn accept(&self) -> io::Result<(Box<dyn Stream>, Peer, Option<TlsAcceptor>)> {
        match self {
            Self::Unix(listener) => {
                let (stream, _) = listener.accept().await?;
                let is_root =
                    [0, nix::unistd::geteuid().as_raw()].contains(&stream.peer_cred()?.uid());
                let right = Some(if is_root { Right::Control } else { Right::Read });
                Ok((Box::new(stream), Peer { right, ..Peer::default() }, None))
            }
            Self::Tcp(listener, tls) => {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                Ok((Box::new(stream), Peer::default(), tls.clone()))
            }
        }
    }
}

pub(super) fn serve(listener: Listener, routes: Router, shutdown: &Shutdown) {
    let mut stopping = shutdown.subscribe();
    tokio::spawn(async move {
        let mut strangers: VecDeque<(Weak<Peer>, AbortHandle)> = VecDeque::new();
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = stopping.changed() => return,
            };
            let Ok((stream, peer, tls)) = accepted else {
                // Descriptors may have run out.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let peer = Arc::new(peer);
            let (weak, routes, stopping) =
                (Arc::downgrade(&peer), routes.clone(), stopping.clone());
            let task = tokio::spawn(async move {
                let probation = async {
                    tokio::time::sleep(PROBATION).await;
                    if !peer.is_stranger() {
                        std::future::pending::<()>().await;
                    }
                };
                tokio::select! {
                    _ = converse(stream, tls, routes.layer(Extension(Arc::clone(&peer))), stopping) => {}
                    () = probation => {}
                }
            });
            strangers.retain(|(peer, _)| peer.upgrade().is_some_and(|peer| peer.is_stranger()));
            strangers.push_back((weak, task.abort_handle()));
            if strangers.len() > MAX_STRANGERS {
                strangers.pop_front().inspect(|(_, task)| task.abort());
            }
        }
    });
}

async fn converse(
    mut stream: Box<dyn Stream>,
    tls: Option<TlsAcceptor>,
    routes: Router,
    mut stopping: watch::Receiver<()>,
) -> io::Result<()> {
    if let Some(tls) = tls {
        stream = Box::new(tls.accept(stream).await?);
    }
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(KEEP_ALIVE);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEP_ALIVE)
        .keep_alive_timeout(KEEP_ALIVE);
    let mut connection = std::pin::pin!(
        builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
    );
    tokio::select! {
        outcome = connection.as_mut() => return outcome.map_err(io::Error::other),
        _ = stopping.changed() => connection.as_mut().graceful_shutdown(),
    }
    connection.await.map_err(io::Error::other)
}
