//! Where a report's data is: in a daemon, or in a file.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use memtrace_api::{Address, Client, Credentials, Token};
use memtrace_profile::Source;
use memtrace_profile::store::{DEFAULT_DATA_DIR, FILE_NAME, Reader};
use memtrace_profile::text::read_saved;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Source (by default the local daemon, or its data once it has stopped)"
)]
pub(crate) struct Origin {
    /// Read a recording, or a daemon's data directory
    #[arg(short, long, value_name = "FILE|DIR")]
    input: Option<PathBuf>,
    /// Ask this daemon. Its token, if it wants one, is read from MEMTRACE_TOKEN or --token-file
    #[arg(long, value_name = "unix:PATH|HOST:PORT", env = "MEMTRACE_SERVER")]
    server: Option<Address>,
    /// Read the daemon's token from this file
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust this certificate authority. For a public one, give --server https://HOST:PORT
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

impl Origin {
    pub(crate) fn open(&self) -> Result<Box<dyn Source>> {
        if let Some(path) = &self.input {
            return Ok(Box::new(Reader::open(path)?));
        }
        let data_dir = Path::new(DEFAULT_DATA_DIR);
        let has_own_data =
            || self.address() == Address::default() && data_dir.join(FILE_NAME).exists();
        match self.connect() {
            Ok(client) => Ok(Box::new(client)),
            Err(error) if is_absent(&error) && has_own_data() => {
                Ok(Box::new(Reader::open(data_dir)?))
            }
            Err(error) => Err(self.explain(error)),
        }
    }

    /// For what only a running daemon can do.
    pub(crate) fn daemon(&self) -> Result<Client> {
        ensure!(
            self.input.is_none(),
            "this takes a running daemon, not -i. For a file, try `memtrace ui`"
        );
        self.connect().map_err(|error| self.explain(error))
    }

    /// The daemon, or `None` if none was named and the local one is not there to be asked.
    pub(crate) fn daemon_if_any(&self) -> Result<Option<Client>> {
        match self.connect() {
            Ok(client) => Ok(Some(client)),
            Err(error)
                if self.server.is_none()
                    && (is_absent(&error) || error.kind() == ErrorKind::PermissionDenied) =>
            {
                Ok(None)
            }
            Err(error) => Err(self.explain(error)),
        }
    }

    pub(crate) fn is_file(&self) -> bool {
        self.input.is_some()
    }

    /// Whether the daemon is on this machine.
    pub(crate) fn is_local(&self) -> bool {
        matches!(self.address(), Address::Unix(_))
    }

    fn address(&self) -> Address {
        self.server.clone().unwrap_or_default()
    }

    fn connect(&self) -> io::Result<Client> {
        let unreadable = |error| io::Error::other(format!("cannot read --tls-ca: {error}"));
        let authority = self.tls_ca.as_deref().map(read_saved).transpose().map_err(unreadable)?;
        let token = self.token().transpose().map_err(io::Error::other)?;
        Client::connect(&self.address(), Credentials { token, authority })
    }

    fn token(&self) -> Option<Result<Token, String>> {
        if let Some(path) = &self.token_file {
            return Some(Token::read(path));
        }
        let variable = std::env::var_os("MEMTRACE_TOKEN").filter(|value| !value.is_empty())?;
        Some(variable.to_string_lossy().parse().map_err(|problem| {
            format!(
                "cannot use MEMTRACE_TOKEN: {problem}. To read it from a file, give --token-file"
            )
        }))
    }

    fn explain(&self, error: io::Error) -> anyhow::Error {
        let address = self.address();
        match error.kind() {
            ErrorKind::PermissionDenied => {
                anyhow!("you may not read {address}. Use sudo, or join the memtrace group")
            }
            _ if is_absent(&error) => anyhow!(
                "no daemon is listening on {address}. Start one with `sudo memtraced --pid PID`, \
                 or read a recording or a stopped daemon's data directory with -i"
            ),
            _ => anyhow!(error).context(format!("cannot reach the daemon on {address}")),
        }
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
}
