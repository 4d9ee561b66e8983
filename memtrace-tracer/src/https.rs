//! Whom memtrace trusts when it is a client of debuginfod or Pyroscope. TLS uses the cryptography that
//! the program has installed.

use rustls::CertificateError;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// Trusts the system's certificate authorities, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR` if either
/// is set. The public ones are built in and always trusted, since a container may have no such files.
pub fn tls_config() -> TlsConfig {
    let system = rustls_native_certs::load_native_certs();
    for error in &system.errors {
        tracing::warn!(
            "cannot read a certificate authority: {error}. Check SSL_CERT_FILE and SSL_CERT_DIR"
        );
    }
    let own = system.certs.iter().map(|root| Certificate::from_der(root).to_owned());
    let public = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter();
    let roots = public.map(|root| Certificate::from_der(root)).chain(own);
    TlsConfig::builder().root_certs(RootCerts::from(roots)).build()
}

/// Says why a request failed. If the server's authority is not trusted, it also says what to do.
pub fn explain(error: &ureq::Error) -> String {
    let cause = match error {
        ureq::Error::Rustls(cause) => Some(cause),
        ureq::Error::Io(error) => error.get_ref().and_then(|cause| cause.downcast_ref()),
        _ => None,
    };
    match cause {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "the server's certificate comes from an authority that is not trusted. Add that \
             authority to the system's, or set SSL_CERT_FILE to its PEM file, and start again"
                .to_owned()
        }
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_public_authorities_are_trusted_whatever_the_system_has() {
        let config = tls_config();
        let RootCerts::Specific(roots) = config.root_certs() else { panic!("there is no list") };
        let public = webpki_root_certs::TLS_SERVER_ROOT_CERTS;
        assert!(public.len() > 100);
        assert!(public.iter().all(|public| roots.iter().any(|root| root.der() == &**public)));
    }
}
