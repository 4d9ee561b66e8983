//! Tests that need other programs installed, or that no kernel could change.

mod config;
mod containers;
mod daemon;
mod errors;
mod fleet;
mod gate;
mod grpc;
mod host;
mod java;
mod kubernetes;
mod leaks;
mod names;
mod perf_maps;
mod push;
mod real_programs;
mod record;
mod reports;
mod tcp;
mod ui;
mod watch;
