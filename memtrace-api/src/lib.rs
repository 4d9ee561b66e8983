//! The gRPC schema, its mapping to and from the store's types, and a client.

mod address;
mod chunks;
mod client;
mod convert;

pub use address::Address;
pub use chunks::{profile_chunks, tick_chunks};
pub use client::{Client, Credentials};
pub use convert::status_of;

/// Chooses the cryptography for all TLS in this process. Call it first.
#[expect(deprecated, reason = "the post-quantum provider is a large C build")]
pub fn install_cryptography() {
    // It fails only if one is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
}

pub mod v1 {
    #![allow(clippy::allow_attributes_without_reason, reason = "the code is generated")]

    tonic::include_proto!("memtrace.v1");

    /// For server reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}
