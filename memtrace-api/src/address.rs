//! Where a daemon listens.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

/// The room in a `sockaddr_un`, less the final NUL.
const MAX_PATH_BYTES: usize = 107;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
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
            None | Some("") => Err(format!("expected unix:PATH, such as {}", Self::default())),
            Some(path) if path.len() > MAX_PATH_BYTES => Err(format!(
                "a socket's path holds at most {MAX_PATH_BYTES} bytes. Choose a shorter one"
            )),
            Some(path) => Ok(Self::Unix(path.into())),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Unix(path) = self;
        write!(f, "unix:{}", path.display())
    }
}
