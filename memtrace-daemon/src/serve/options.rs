//! The options that say where the daemon listens, and who may use it.

use std::path::PathBuf;

use memtrace_api::Address;

#[derive(clap::Args)]
#[command(next_help_heading = "Serving")]
#[group(id = "serve")]
pub(crate) struct Options {
    /// Where to serve gRPC; may be repeated
    #[arg(long, value_name = "unix:PATH|HOST:PORT", default_values_t = [Address::default()])]
    pub(super) listen: Vec<Address>,
    /// Serve /debug/pprof, /metrics and /healthz here
    #[arg(long, value_name = "HOST:PORT")]
    pub(super) http: Option<String>,
    /// The bearer token that lets TCP clients read. Prefer its variable, which `ps` does not show
    #[arg(long, conflicts_with = "token_file")]
    pub(super) token: Option<String>,
    /// Read that token from a file
    #[arg(long, value_name = "FILE")]
    pub(super) token_file: Option<PathBuf>,
    /// A file with another token, which also lets its holder start and stop traces
    #[arg(long, value_name = "FILE")]
    pub(super) control_token_file: Option<PathBuf>,
    /// Let anyone who can reach a TCP port read
    #[arg(long, conflicts_with_all = ["token", "token_file"])]
    pub(super) no_auth: bool,
    /// Use TLS on TCP, with this PEM certificate chain
    #[arg(long, value_name = "FILE")]
    pub(super) tls_cert: Option<PathBuf>,
    /// And this PEM key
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
            return Err("listening on TCP takes a bearer token: give --token-file FILE or MEMTRACED_TOKEN, or else --no-auth".to_owned());
        }
        if wants_tls && self.tls_cert.is_none() || self.tls_cert.is_some() && self.tls_key.is_none()
        {
            return Err("TLS takes both --tls-cert and --tls-key".to_owned());
        }
        Ok(())
    }
}
