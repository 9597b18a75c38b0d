//! The one TLS implementation that every client in the process uses.

/// Call it before making any HTTP, AMQP or Redis client. Calling it again does nothing.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds with a C compiler alone")]
pub fn install_tls_provider() {
    // The only error is that a provider is already installed.
    let _ = rustls::crypto::ring::default_provider().install_default();
}
