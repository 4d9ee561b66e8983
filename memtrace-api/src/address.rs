//! Where a daemon listens.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

/// The room in a `sockaddr_un`, less the final NUL.
const MAX_PATH_BYTES: usize = 107;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
    Tcp { host_and_port: String, has_tls: bool },
}

impl Default for Address {
    fn default() -> Self {
        Self::Unix("/run/memtrace/memtraced.sock".into())
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // gRPC's own spelling is `unix:///path`.
        match text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:")) {
            None => {
                let rest = text.strip_prefix("https://");
                let host_and_port =
                    rest.or(text.strip_prefix("http://")).unwrap_or(text).trim_end_matches('/');
                match host_and_port.rsplit_once(':') {
                    Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
                        Ok(Self::Tcp {
                            host_and_port: host_and_port.to_owned(),
                            has_tls: rest.is_some(),
                        })
                    }
                    _ => Err(format!(
                        "expected unix:PATH or HOST:PORT, such as {} or 127.0.0.1:7070",
                        Self::default()
                    )),
                }
            }
            Some("") => Err(format!("expected a path, as in {}", Self::default())),
            Some(path) if path.len() > MAX_PATH_BYTES => Err(format!(
                "a socket's path holds at most {MAX_PATH_BYTES} bytes. Choose a shorter one"
            )),
            Some(path) => Ok(Self::Unix(path.into())),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp { host_and_port, has_tls: true } => write!(f, "https://{host_and_port}"),
            Self::Tcp { host_and_port, .. } => f.write_str(host_and_port),
        }
    }
}
