//! Puts HTTPS in front of a plain server, with a certificate from an authority that is made for the test.

use crate::{Running, Scratch, command, http, stdout_of};

pub struct PrivateTls {
    pub url: String,
    /// The authority's certificate, which is alone in its directory.
    pub authority: String,
    _proxy: Running,
    _scratch: Scratch,
}

impl PrivateTls {
    pub fn before(plain_url: &str) -> Self {
        let scratch = Scratch::default();
        let [authority, authority_key, certificate, key] =
            ["trusted/ca.crt", "ca.key", "tls.crt", "tls.key"].map(|name| scratch.path(name));
        let issue = |options: &[&str]| {
            let new = ["-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"];
            stdout_of(command(&["openssl", "req"]).args(new).args(options))
        };
        issue(&["-subj", "/CN=Company", "-out", &authority, "-keyout", &authority_key]);
        issue(
            &[
                &["-subj", "/CN=server", "-out", &certificate, "-keyout", &key][..],
                &["-CA", &authority, "-CAkey", &authority_key],
                &["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"],
            ]
            .concat(),
        );

        let port = http::free_port();
        let front =
            format!("OPENSSL-LISTEN:{port},bind=127.0.0.1,fork,verify=0,cert=tls.crt,key=tls.key");
        let mut socat =
            command(&["socat", "-d", "-d", &front, &plain_url.replace("http://", "TCP:")]);
        socat.current_dir(scratch.path("."));
        let mut proxy = Running::start(socat);
        proxy.read_until("listening on");
        Self {
            url: format!("https://127.0.0.1:{port}"),
            authority,
            _proxy: proxy,
            _scratch: scratch,
        }
    }
}
