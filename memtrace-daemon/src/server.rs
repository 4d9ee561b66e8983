//! Runs the gRPC services, and listens for the signals that stop the daemon, on a thread of their own.

use std::time::Duration;

use anyhow::Result;
use memtrace_api::v1::{self, memtrace_server::MemtraceServer};
use tokio::net::UnixListener;
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::service::Routes;

use crate::files::Socket;
use crate::service::Service;

/// How long clients have to take their last answers.
const GRACE: Duration = Duration::from_millis(500);

pub(crate) struct Server {
    runtime: Runtime,
    listeners: JoinSet<Result<(), tonic::transport::Error>>,
    stopping: watch::Sender<()>,
}

impl Server {
    pub(crate) fn start(service: Service, sockets: &[Socket]) -> Result<Self> {
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("grpc")
            .enable_all()
            .build()?;
        let entered = runtime.enter();
        for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
            let (mut signal, tracer) = (signal(kind)?, service.tracer.clone());
            runtime.spawn(async move { signal.recv().await.map(|()| tracer.stop()) });
        }

        let (health, health_service) = tonic_health::server::health_reporter();
        runtime.block_on(health.set_serving::<MemtraceServer<Service>>());
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let routes = Routes::new(MemtraceServer::new(service))
            .add_service(health_service)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);

        let (mut listeners, stopping) = (JoinSet::new(), watch::Sender::new(()));
        for socket in sockets {
            socket.listener.set_nonblocking(true)?;
            let connections =
                UnixListenerStream::new(UnixListener::from_std(socket.listener.try_clone()?)?);
            let mut stopping = stopping.subscribe();
            let router = tonic::transport::Server::builder().add_routes(routes.clone());
            listeners.spawn(router.serve_with_incoming_shutdown(connections, async move {
                _ = stopping.changed().await
            }));
        }
        drop(entered);
        Ok(Self { runtime, listeners, stopping })
    }

    pub(crate) fn stop(self) {
        drop(self.stopping);
        self.runtime
            .block_on(async { _ = tokio::time::timeout(GRACE, self.listeners.join_all()).await });
        self.runtime.shutdown_timeout(GRACE);
    }
}
