//! Tests that need other programs installed, or that no kernel could change.

mod containers;
mod daemon;
mod errors;
mod gate;
mod grpc;
mod names;
mod real_programs;
mod record;
