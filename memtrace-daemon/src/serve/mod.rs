//! Serves gRPC and HTTP, and listens for the signals that stop the daemon, on a thread of their own.

mod auth;
mod connections;
mod grpc;
mod http;
mod metrics;
mod socket;
mod watch;

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use memtrace_api::Address;
use memtrace_profile::store::Reader;
use memtrace_tracer::{Policy, Remote};
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

use self::auth::Guard;
use self::connections::{Listener, Shutdown};
pub(crate) use self::metrics::Metrics;
use self::socket::Socket;
pub(crate) use self::watch::{Feed, Publisher};

/// How long clients have to take their last answers.
const GRACE: Duration = Duration::from_millis(300);
/// A query waits this long for the present tick, and then makes do with the last.
const FRESHNESS_WAIT: Duration = Duration::from_secs(30);
/// Each query may take much memory, so more than this wait their turn.
static QUERIES: Semaphore = Semaphore::const_new(4);

#[derive(clap::Args)]
#[command(next_help_heading = "Serving")]
#[group(id = "serve")]
pub(crate) struct Options {
    /// Where to serve gRPC; may be repeated
    #[arg(long, value_name = "unix:PATH|HOST:PORT", default_values_t = [Address::default()])]
    listen: Vec<Address>,
    /// Serve /debug/pprof, /metrics and /healthz here
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// The bearer token that lets TCP clients read. Prefer its variable, which `ps` does not show
    #[arg(long, conflicts_with = "token_file")]
    token: Option<String>,
    /// Read that token from a file
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A file with another token, which also lets its holder start and stop traces
    #[arg(long, value_name = "FILE")]
    control_token_file: Option<PathBuf>,
    /// Let anyone who can reach a TCP port read
    #[arg(long, conflicts_with_all = ["token", "token_file"])]
    no_auth: bool,
    /// Use TLS on TCP, with this PEM certificate chain
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// And this PEM key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
}

impl Options {
    pub(crate) fn check(&self) -> Result<(), String> {
        let has_tcp = self.http.is_some()
            || self.listen.iter().any(|address| matches!(address, Address::Tcp { .. }));
        let wants_tls = self.tls_key.is_some()
            || self
                .listen
                .iter()
                .any(|address| matches!(address, Address::Tcp { has_tls: true, .. }));
        let has_token =
            self.token.is_some() || self.token_file.is_some() || self.control_token_file.is_some();
        if has_tcp && !has_token && !self.no_auth {
            return Err("listening on TCP takes a bearer token: give --token-file FILE or MEMTRACED_TOKEN, or else --no-auth".to_owned());
        }
        if wants_tls && self.tls_cert.is_none() || self.tls_cert.is_some() && self.tls_key.is_none()
        {
            return Err("TLS takes both --tls-cert and --tls-key".to_owned());
        }
        Ok(())
    }
}

/// What every service answers from.
pub(crate) struct Backend {
    pub(crate) store: PathBuf,
    pub(crate) tracer: Remote,
    pub(crate) feed: Feed,
    pub(crate) metrics: Arc<Metrics>,
    /// For a process that a client asks for.
    pub(crate) policy: Policy,
}

impl Backend {
    /// The store is let go before the answer is sent, so a slow client pins nothing in it.
    async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        question: impl FnOnce(&Reader) -> memtrace_profile::Result<T> + Send + 'static,
    ) -> memtrace_profile::Result<T> {
        let (backend, turn) = (Arc::clone(self), QUERIES.acquire().await);
        let answer = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            backend.tracer.flush(FRESHNESS_WAIT);
            question(&Reader::beside_writer(&backend.store)?)
        });
        answer.await.map_err(|error| memtrace_profile::Error::Unavailable(error.to_string()))?
    }
}

pub(crate) struct Server {
    runtime: Runtime,
    shutdown: Shutdown,
    sockets: Vec<Socket>,
}

impl Server {
    pub(crate) fn start(backend: Backend, options: &Options) -> Result<Self> {
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(1)
            // A new thread for each query would leave megabytes behind in one malloc arena after another.
            .thread_keep_alive(Duration::MAX)
            .thread_name("serve")
            .enable_all()
            .build()?;
        let entered = runtime.enter();
        for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
            let (mut signal, tracer) = (signal(kind)?, backend.tracer.clone());
            runtime.spawn(async move { signal.recv().await.map(|()| tracer.stop()) });
        }
        let (backend, guard, tls) =
            (Arc::new(backend), Guard::new(options)?, connections::tls(options)?);
        let (shutdown, mut sockets) = (Shutdown::new(()), Vec::new());
        let serve = |listener, routes: &Router| {
            connections::serve(listener, guard.protect(routes.clone()), &shutdown)
        };
        let tcp = |address: &str, option: &str| {
            let listener = TcpListener::bind(address)
                .and_then(|listener| Listener::tcp(listener, tls.clone()));
            listener.with_context(|| format!("cannot listen on {address}. Choose another {option}"))
        };
        let routes = runtime.block_on(grpc::routes(Arc::clone(&backend)))?;
        for address in &options.listen {
            match address {
                Address::Unix(path) => {
                    serve(Listener::unix(&sockets.push_mut(Socket::bind(path)?).listener)?, &routes)
                }
                Address::Tcp { host_and_port, .. } => {
                    serve(tcp(host_and_port, "--listen")?, &routes)
                }
            }
        }
        if let Some(address) = &options.http {
            serve(tcp(address, "--http")?, &http::routes(backend));
        }
        drop(entered);
        Ok(Self { runtime, shutdown, sockets })
    }

    /// From here on a client finds no socket, and reads the data directory.
    pub(crate) fn stop(self) {
        drop(self.sockets);
        self.shutdown.send_replace(());
        self.runtime
            .block_on(async { _ = tokio::time::timeout(GRACE, self.shutdown.closed()).await });
        self.runtime.shutdown_timeout(GRACE);
    }
}
