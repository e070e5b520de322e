//! TLS that trusts the system's roots.

use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

#[cfg(target_os = "macos")]
pub(crate) fn config() -> TlsConfig {
    TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(RootCerts::PlatformVerifier).build()
}

/// `SSL_CERT_FILE` and `SSL_CERT_DIR` replace the system's roots.
#[cfg(not(target_os = "macos"))]
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is a much lighter build than aws-lc"
)]
pub(crate) fn config() -> TlsConfig {
    let found = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = found.iter().map(|der| ureq::tls::Certificate::from_der(der).to_owned()).collect();
    TlsConfig::builder()
        .provider(TlsProvider::Rustls)
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
        .root_certs(RootCerts::new_with_certs(&roots))
        .build()
}
