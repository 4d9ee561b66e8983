//! Tests that need other programs installed, or that no kernel could change.

mod containers;
mod daemon;
mod errors;
mod gate;
mod grpc;
mod java;
mod leaks;
mod names;
mod perf_maps;
mod real_programs;
mod record;
mod reports;
mod ui;
mod watch;
