//! Serves gRPC and HTTP, and listens for the signals that stop the daemon, on threads of their own.

mod auth;
mod backend;
mod ceiling;
mod connections;
mod delivery;
mod exposition;
mod fresh;
mod grpc;
mod http;
mod known;
mod metrics;
mod options;
mod part_metrics;
mod room;
mod scans;
mod signals;
mod socket;
mod watch;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use memtrace_api::Address;
use tokio::runtime::{self, Runtime};

use self::auth::Guard;
pub(crate) use self::backend::Backend;
use self::connections::{Listener, Shutdown};
pub(crate) use self::fresh::FreshSurveys;
pub(crate) use self::known::Known;
pub(crate) use self::metrics::{Failure, Metrics};
pub(crate) use self::options::Options;
pub(crate) use self::room::ROOM;
use self::socket::Socket;
pub(crate) use self::watch::Publisher;

/// How long clients have to take their last answers.
const GRACE: Duration = Duration::from_millis(300);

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
        let tracer = backend.tracer.clone();
        signals::listen(move || tracer.stop())?;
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
