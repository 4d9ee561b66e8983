//! The log, on standard error. `MEMTRACE_LOG=debug` makes it say more.

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub fn init(default: Level) {
    let level =
        std::env::var("MEMTRACE_LOG").ok().and_then(|name| name.parse().ok()).unwrap_or(default);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let ours = Targets::new().with_target("memtrace", level).with_default(LevelFilter::ERROR);
    tracing_subscriber::registry().with(lines).with(ours).init();
}
