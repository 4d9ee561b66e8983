//! `memtraced`: traces processes into a store, and serves that.

mod config;
mod history;
mod push;
mod select;
mod serve;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Result;
use memtrace_profile::store::{DEFAULT_DATA_DIR, Retention};
use memtrace_tracer::{Budget, Policy, Process, Tracer};

use crate::config::Config;
use crate::history::History;
use crate::select::Rules;
use crate::serve::{Backend, Failure, FreshSurveys, Known, Metrics, Publisher, Server};

fn main() -> ExitCode {
    keep_little_free_memory();
    memtrace_api::install_cryptography();
    memtrace_setup::log::init(tracing::Level::INFO);
    match Config::load().map_err(Into::into).and_then(|config| config.map_or(Ok(()), run)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("memtraced: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Left alone, glibc lets each thread's heap keep twice the largest block that was ever freed, and
/// `malloc_trim` does not reach that. Setting the threshold, even to its default, stops it from rising.
fn keep_little_free_memory() {
    // SAFETY: no other thread exists yet that could be allocating.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, 128 << 10)
    };
}

fn run(mut config: Config) -> Result<()> {
    // Under the systemd unit and the chart, the data directory is the only disk that can be written.
    config.tracing.debug_cache.get_or_insert_with(|| config.data_dir.join("debuginfod"));
    let mut targets =
        config.select.pid.iter().map(|&pid| Process::select(pid)).collect::<Result<Vec<_>>>()?;
    let (policy, has_rules) = (config.tracing.policy(Budget::FOR_PID), config.select.has_rules());
    let waiting =
        if config.select.when_growing { std::mem::take(&mut targets) } else { Vec::new() };
    let mut tracer = Tracer::new(config.tracing.settings())?;
    let retention = Retention { retain: config.retain, max_disk: config.max_disk };
    let mut history = History::open(&config.data_dir, retention)?;
    let store = history.path.clone();
    tracer.number_traces_from(history.writer.next_trace_id()?);

    let (publisher, metrics) = (Publisher::new(), Arc::new(Metrics::default()));
    push::start(config.push, &history, Arc::clone(&metrics))?;
    let is_store_behind = Arc::new(AtomicBool::new(false));
    let pods = config.select.watch_pods()?;
    let backend = Backend {
        known: Arc::new(Known {
            surveyor: tracer.surveyor(),
            tracer: tracer.handle(),
            pods: pods.clone(),
            store: store.clone(),
            debug_dirs: config.tracing.settings().debug_dirs,
        }),
        fresh: FreshSurveys::new(),
        store,
        is_store_behind: Arc::clone(&is_store_behind),
        tracer: tracer.handle(),
        feed: publisher.feed(),
        metrics: Arc::clone(&metrics),
        policy,
    };
    let server = Server::start(backend, &config.serve)?;
    let begin = || {
        if has_rules || !waiting.is_empty() {
            select::start(
                Rules::new(config.select, pods, &config.tracing)?,
                waiting,
                tracer.process_events()?,
                tracer.handle(),
                tracer.surveyor(),
            )?;
        }
        follow(&mut tracer, targets, &config.tracing.pid_policy())
    };
    let traced = begin().and_then(|()| {
        tracer.run(|tick| {
            metrics.observe_surveys(&tick.surveys);
            metrics.observe(&tick.updates);
            history.store(tick)?.into_iter().for_each(|updates| publisher.publish(updates));
            is_store_behind.store(history.is_behind(), SeqCst);
            if history.is_behind() {
                metrics.count_failure(Failure::Store);
            }
            Ok(())
        })
    });
    drop(publisher);
    server.stop();
    traced.and(history.close())?;
    let source = match config.data_dir == Path::new(DEFAULT_DATA_DIR) {
        true => String::new(),
        false => format!(" -i {}", config.data_dir.display()),
    };
    tracing::info!("the history is stored. To see it: memtrace flame{source} > out.svg");
    Ok(())
}

/// Fails only if none of the targets can be traced.
fn follow(tracer: &mut Tracer, targets: Vec<Process>, policy: &Policy) -> Result<()> {
    let count = targets.len();
    let mut errors: Vec<_> = targets
        .into_iter()
        .filter_map(|target| tracer.follow(&target, policy.clone()).err())
        .collect();
    let fatal = if errors.len() == count { errors.pop() } else { None };
    errors.iter().for_each(|error| tracing::warn!("{error:#}"));
    fatal.map_or(Ok(()), Err)
}
