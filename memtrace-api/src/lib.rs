//! The gRPC schema, its mapping to and from the store's types, and a client.

mod address;
mod chunks;
mod client;
mod convert;
mod token;
pub mod v1;

pub use address::Address;
pub use chunks::{profile_chunks, survey_messages, tick_chunks};
pub use client::{Client, Credentials, Fresh};
pub use convert::status_of;
pub use token::Token;

/// Chooses the cryptography for all TLS in this process. Call it first.
#[expect(deprecated, reason = "the post-quantum provider is a large C build")]
pub fn install_cryptography() {
    // It fails only if one is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
}
