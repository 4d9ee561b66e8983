//! Tests that need other programs installed, or that no kernel could change.

mod compatibility;
mod config;
mod containers;
mod daemon;
mod errors;
mod faults;
mod fleet;
mod floods;
mod gate;
mod grpc;
mod host;
mod hostile;
mod java;
mod kubernetes;
mod leaks;
mod names;
mod perf_maps;
mod push;
mod real_programs;
mod record;
mod reports;
mod soak;
mod tcp;
mod ui;
mod watch;
