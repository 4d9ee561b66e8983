//! The options that say where the daemon listens, and who may use it.

use std::path::PathBuf;

use memtrace_api::Address;

#[derive(clap::Args)]
#[command(next_help_heading = "Serving")]
#[group(id = "serve")]
pub(crate) struct Options {
    /// Where to serve the gRPC API, which `memtrace` connects to; may be repeated
    ///
    /// A TCP address, such as 127.0.0.1:7070, also needs a token (see --token-file) or --no-auth.
    #[arg(long, value_name = "unix:PATH|HOST:PORT", default_values_t = [Address::default()])]
    pub(super) listen: Vec<Address>,
    /// Serve HTTP on this address, such as 127.0.0.1:7071
    ///
    /// It serves pprof profiles under /debug/pprof, Prometheus metrics at /metrics, and a health
    /// check at /healthz. This option also needs a token (see --token-file) or --no-auth.
    #[arg(long, value_name = "HOST:PORT")]
    pub(super) http: Option<String>,
    /// The bearer token that TCP clients must send to read data
    ///
    /// Other users can see a command line with `ps`, so prefer MEMTRACED_TOKEN or --token-file.
    #[arg(long, conflicts_with = "token_file")]
    pub(super) token: Option<String>,
    /// A file with the bearer token that TCP clients must send to read data
    ///
    /// A token is one line of ASCII, such as the output of `openssl rand -hex 16`.
    #[arg(long, value_name = "FILE")]
    pub(super) token_file: Option<PathBuf>,
    /// A file with a second token, which lets TCP clients start and stop traces as well as read
    #[arg(long, value_name = "FILE")]
    pub(super) control_token_file: Option<PathBuf>,
    /// Let anyone who can reach the TCP ports read data without a token
    #[arg(long, conflicts_with_all = ["token", "token_file"])]
    pub(super) no_auth: bool,
    /// Use TLS on the TCP ports, with the certificate chain in this PEM file; needs --tls-key
    #[arg(long, value_name = "FILE")]
    pub(super) tls_cert: Option<PathBuf>,
    /// The PEM file with the private key for --tls-cert
    #[arg(long, value_name = "FILE")]
    pub(super) tls_key: Option<PathBuf>,
}

impl Options {
    pub(crate) fn check(&self) -> Result<(), String> {
        let has_tcp = self.http.is_some()
            || self.listen.iter().any(|address| matches!(address, Address::Tcp { .. }));
        let wants_tls = self.tls_key.is_some()
            || self
                .listen
                .iter()
                .any(|address| matches!(address, Address::Tcp { has_tls: true, .. }));
        let has_token =
            self.token.is_some() || self.token_file.is_some() || self.control_token_file.is_some();
        if has_tcp && !has_token && !self.no_auth {
            return Err("listening on TCP needs a bearer token: give --token-file FILE or set \
                 MEMTRACED_TOKEN. To let anyone read without one, give --no-auth"
                .to_owned());
        }
        if wants_tls && self.tls_cert.is_none() || self.tls_cert.is_some() && self.tls_key.is_none()
        {
            return Err("TLS needs both --tls-cert and --tls-key".to_owned());
        }
        Ok(())
    }
}
