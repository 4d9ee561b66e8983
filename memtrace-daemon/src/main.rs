//! `memtraced`: traces processes into a store, and serves that over gRPC.

mod config;
mod files;
mod server;
mod service;
mod watch;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use memtrace_profile::store::{DEFAULT_DATA_DIR, Retention};
use memtrace_tracer::{Budget, Process, Tracer};

use crate::config::Config;
use crate::files::Socket;
use crate::server::Server;
use crate::service::Service;
use crate::watch::Publisher;

fn main() -> ExitCode {
    let config = Config::load();
    memtrace_tracer::log::init(tracing::Level::INFO);
    match run(config) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("memtraced: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(config: Config) -> Result<()> {
    let targets = config.pid.iter().map(|&pid| Process::select(pid)).collect::<Result<Vec<_>>>()?;
    let mut tracer = Tracer::new(config.tracing, Budget::FOR_PID)?;
    let retention = Retention { retain: config.retain, max_disk: config.max_disk };
    let (store, mut writer) = files::open_store(&config.data_dir, retention)?;
    tracer.number_traces_from(writer.next_trace_id()?);
    let sockets = config.listen.iter().map(Socket::bind).collect::<Result<Vec<_>>>()?;
    let publisher = Publisher::new();
    let server = Server::start(
        Service { store, tracer: tracer.remote(), feed: publisher.feed() },
        &sockets,
    )?;

    let traced = follow(&mut tracer, targets).and_then(|()| {
        tracer.run(|updates| {
            let did_fit = writer.fits_disk();
            writer.append(&updates)?;
            if did_fit && !writer.fits_disk() {
                tracing::warn!(
                    "the live traces' stacks and totals alone take more than --max-disk. Raise it"
                );
            }
            publisher.publish(updates);
            Ok(())
        })
    });
    // From here on a client finds no socket, and reads the data directory.
    drop((sockets, publisher));
    server.stop();
    writer.close()?;
    traced?;
    let source = match config.data_dir == Path::new(DEFAULT_DATA_DIR) {
        true => String::new(),
        false => format!(" -i {}", config.data_dir.display()),
    };
    tracing::info!("the history is stored. To see it: memtrace flame{source} > out.svg");
    Ok(())
}

/// Fails only if none of the targets can be traced.
fn follow(tracer: &mut Tracer, targets: Vec<Process>) -> Result<()> {
    let count = targets.len();
    let mut errors: Vec<_> =
        targets.into_iter().filter_map(|target| tracer.follow(target).err()).collect();
    let fatal = if errors.len() == count { errors.pop() } else { None };
    errors.iter().for_each(|error| tracing::warn!("{error:#}"));
    fatal.map_or(Ok(()), Err)
}
