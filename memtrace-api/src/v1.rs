//! The messages, client and server that are generated from `proto/memtrace/v1/memtrace.proto`.

#![allow(clippy::allow_attributes_without_reason, reason = "the code is generated")]

tonic::include_proto!("memtrace.v1");

/// The compiled schema, which the daemon serves through gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
