//! Where a report's data is: in a daemon, in a recording, or in heap dumps.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use memtrace_api::{Address, Client, Credentials, Token};
use memtrace_dumps::{Dumps, is_recording};
use memtrace_profile::Source;
use memtrace_profile::store::{DEFAULT_DATA_DIR, FILE_NAME, Reader};
use memtrace_profile::text::read_saved;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Source (by default the local daemon, or its data once it has stopped)"
)]
pub(crate) struct Origin {
    /// Read a recording or a daemon's data directory; or dumps of jemalloc, gperftools or pprof, or a directory of those
    #[arg(short, long, value_name = "FILE|DIR", num_args = 1..)]
    input: Vec<PathBuf>,
    /// For heap dumps, and `heap` without a daemon: look here first for binaries and debug files. May be repeated
    #[arg(long, value_name = "DIR", value_parser = directory)]
    debug_dir: Vec<PathBuf>,
    /// Ask this daemon. Its token, if it wants one, is read from MEMTRACE_TOKEN or --token-file
    #[arg(long, value_name = "unix:PATH|HOST:PORT", env = "MEMTRACE_SERVER")]
    server: Option<Address>,
    /// Read the daemon's token from this file
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust this certificate authority. For a public one, give --server https://HOST:PORT
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Dumps are read only once, although `memtrace ui` opens its source for every request.
    #[arg(skip)]
    dumps: OnceLock<Result<Dumps, String>>,
}

impl Origin {
    pub(crate) fn open(&self) -> Result<Box<dyn Source>> {
        ensure!(
            self.debug_dir.is_empty()
                || self.dumps.get().is_some()
                || !self.input.iter().all(|it| is_recording(it)),
            "a report takes --debug-dir only for heap dumps. A trace gets its names while it is recorded, so give \
             --debug-dir to `memtraced` or `memtrace record`, and trace again"
        );
        match &self.input[..] {
            [] => {}
            [path] if self.dumps.get().is_none() && is_recording(path) => {
                return Ok(Box::new(Reader::open(path)?));
            }
            paths => {
                let read =
                    || Dumps::open(paths, &self.debug_dir).map_err(|error| error.to_string());
                let dumps = self.dumps.get_or_init(read).clone();
                return Ok(Box::new(dumps.map_err(anyhow::Error::msg)?));
            }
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

    /// Opens the recording or the dumps that a report is compared with.
    pub(crate) fn open_base(&self, path: &Path) -> Result<Box<dyn Source>> {
        Ok(match is_recording(path) {
            true => Box::new(Reader::open(path)?),
            false => Box::new(Dumps::open(&[path.to_owned()], &self.debug_dir)?),
        })
    }

    /// For what only a running daemon can do.
    pub(crate) fn daemon(&self) -> Result<Client> {
        ensure!(
            self.input.is_empty(),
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

    pub(crate) fn inputs(&self) -> &[PathBuf] {
        &self.input
    }

    pub(crate) fn debug_dirs(&self) -> &[PathBuf] {
        &self.debug_dir
    }

    pub(crate) fn is_file(&self) -> bool {
        !self.input.is_empty()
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

fn directory(text: &str) -> Result<PathBuf, &'static str> {
    let path = Some(PathBuf::from(text)).filter(|path| path.is_dir());
    path.ok_or("no such directory. Give the directory that holds the binaries or their debug files")
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
}
