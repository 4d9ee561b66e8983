//! A bearer token, as both the daemon and its clients read it.

use std::path::Path;
use std::str::FromStr;

use memtrace_profile::text::read_saved;

/// One line of ASCII, which is all that an HTTP header can carry.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

impl Token {
    /// Reads a token from its file. The error names the file.
    pub fn read(path: &Path) -> Result<Self, String> {
        let token = read_saved(path).map_err(|error| error.to_string());
        let token = token.and_then(|text| text.parse());
        token.map_err(|problem| format!("cannot use the token in {}: {problem}", path.display()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Token {
    type Err = String;

    /// `$(cat FILE)` and a Kubernetes Secret pass on a file's byte-order mark and line ending, so
    /// those are no part of a token, wherever it comes from.
    fn from_str(text: &str) -> Result<Self, String> {
        let token = text.trim_start_matches('\u{feff}').trim();
        let problem = if token.is_empty() {
            "it is empty"
        } else if token.contains(['\n', '\r']) {
            "it has more than one line"
        } else if !token.chars().all(|c| c.is_ascii_graphic() || c == ' ' || c == '\t') {
            "it has characters that are not ASCII"
        } else {
            return Ok(Self(token.to_owned()));
        };
        Err(format!("{problem}. A token is one line, such as `openssl rand -hex 16` prints"))
    }
}
