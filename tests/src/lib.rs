//! Drives the real binaries against programs that know what they hold. See `programs/truth.h`.

pub mod arch;
mod browser;
mod code;
mod daemon;
mod debug_server;
mod freezer;
pub mod http;
mod private_tls;
mod pyroscope;
mod report;
mod running;
mod sandbox;
mod steal;
mod tree;

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::Once;

pub use browser::{Browser, Engine};
pub use code::{Change, Code};
pub use daemon::Daemon;
pub use debug_server::{DebugServer, Health};
pub use freezer::Freezer;
pub use private_tls::PrivateTls;
pub use pyroscope::{Push, Pyroscope};
pub use report::{Report, Sample};
pub use running::{Running, Truth, descriptor_count, status_bytes, wait_until};
pub use sandbox::{Cgroup, Sandbox};
pub use steal::with_stolen_time;
use tempfile::TempDir;
pub use tree::{Tree, assert_near};

/// Cargo's `target/debug`.
fn profile_dir() -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let found = test.ancestors().find(|it| it.ends_with("debug"));
    found.expect("run the tests with `cargo xtask test`").to_owned()
}

fn existing(path: PathBuf) -> String {
    assert!(path.exists(), "{} is missing: run the tests with `cargo xtask test`", path.display());
    path.to_str().unwrap().to_owned()
}

/// The path of one of `programs/`, as its Makefile names them.
pub fn program(name: &str) -> String {
    existing(profile_dir().with_file_name("programs").join(name))
}

pub fn binary(name: &str) -> String {
    existing(profile_dir().join(name))
}

/// A command whose environment says nothing to memtrace, but that a busy process is to get the gate on any
/// processor.
pub fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).stdin(Stdio::null()).env("MEMTRACE_DEBUG", "gate-when-busy");
    for name in ["SUDO_UID", "SUDO_GID", "DEBUGINFOD_URLS", "MEMTRACE_SERVER", "RUST_BACKTRACE"] {
        command.env_remove(name);
    }
    command
}

/// Quotes a word for a shell script, so that it stays one word whatever it holds.
pub fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// The variables that preload one of `programs/`. The loader splits `LD_PRELOAD` at spaces, so the
/// library's directory goes in the search path instead.
pub fn preloading(library: &str) -> [(&'static str, String); 2] {
    let path = program(library);
    let directory = path.strip_suffix(library).unwrap();
    [("LD_LIBRARY_PATH", directory.to_owned()), ("LD_PRELOAD", library.to_owned())]
}

pub fn memtrace(arguments: &[&str]) -> Command {
    command(&[&[binary("memtrace").as_str()], arguments].concat())
}

/// The `go` of one of conda-forge's packages. It compiles its standard library at first, so its cache is kept.
pub fn go(package: &str, arguments: &[&str]) -> Command {
    let home = profile_dir().with_file_name("go");
    // This file is what `go telemetry off` writes, a command that older releases lack.
    static TELEMETRY_OFF: Once = Once::new();
    TELEMETRY_OFF.call_once(|| {
        std::fs::create_dir_all(home.join(".config/go/telemetry")).unwrap();
        std::fs::write(home.join(".config/go/telemetry/mode"), "off").unwrap();
    });
    let mut go = command(&[&[&*program(&format!("{package}/bin/go"))], arguments].concat());
    go.env("HOME", home).env("GOTOOLCHAIN", "local").env("CGO_ENABLED", "0");
    go
}

/// Go's own pprof.
pub fn go_pprof(arguments: &[&str]) -> String {
    stdout_of(&mut go("go-nocgo", &[&["tool", "pprof"], arguments].concat()))
}

pub fn page_bytes() -> u64 {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).unwrap().unwrap() as u64
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Runs a command that must succeed, and returns what it printed.
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, text(&output.stderr));
    text(&output.stdout)
}

/// Runs a command that must fail with this status, and say all of `phrases`.
pub fn assert_fails(command: &mut Command, status: i32, phrases: &[&str]) {
    let output = command.output().unwrap();
    let message = text(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}: {message}");
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{command:?}: {message}");
}

pub struct Scratch(TempDir);

impl Default for Scratch {
    fn default() -> Self {
        Self(TempDir::new().unwrap())
    }
}

impl Scratch {
    /// The path of `name`, whose parent directories exist.
    pub fn path(&self, name: &str) -> String {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        path.to_str().unwrap().to_owned()
    }

    /// By another process: a descriptor open for writing here could leak into a fork on another
    /// thread, and keep the copy from being run.
    pub fn copy(&self, from: impl AsRef<Path>, name: &str) -> String {
        let path = self.path(name);
        stdout_of(command(&["cp"]).arg(from.as_ref()).arg(&path));
        path
    }
}

/// Something that reports can be made of.
pub trait Source {
    /// The options that name it.
    fn options(&self) -> [String; 2];

    fn ask(&self, arguments: &[&str]) -> Command {
        let mut command = memtrace(arguments);
        command.args(self.options());
        command
    }

    fn report(&self, selection: &[&str]) -> Report {
        serde_json::from_str(&stdout_of(self.ask(&["export", "--format", "json"]).args(selection)))
            .unwrap()
    }

    fn json(&self, arguments: &[&str]) -> serde_json::Value {
        serde_json::from_str(&stdout_of(self.ask(arguments).args(["--format", "json"]))).unwrap()
    }

    /// The description of each trace, oldest first.
    fn traces(&self) -> Vec<serde_json::Value> {
        let status = self.json(&["status"]);
        status["traces"]
            .as_array()
            .unwrap()
            .iter()
            .map(|summary| summary["trace"].clone())
            .collect()
    }

    fn status(&self) -> String {
        stdout_of(&mut self.ask(&["status"]))
    }
}

impl Source for [String; 2] {
    fn options(&self) -> [String; 2] {
        self.clone()
    }
}

/// A file or a data directory.
impl Source for String {
    fn options(&self) -> [String; 2] {
        ["-i".to_owned(), self.clone()]
    }
}

pub struct Recording {
    pub file: String,
    pub truth: Truth,
    pub output: Output,
    _scratch: Scratch,
}

impl Recording {
    /// Records a command exactly. It must succeed.
    pub fn of(words: &[&str]) -> Self {
        Self::with(&["--sample", "exact"], words, |_| {})
    }

    pub fn with(options: &[&str], words: &[&str], adjust: impl FnOnce(&mut Command)) -> Self {
        let scratch = Scratch::default();
        let file = scratch.path("test.memtrace");
        let mut record = memtrace(&[&["record", "-o", &file], options, &["--"], words].concat());
        adjust(&mut record);
        let output = record.output().unwrap();
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        assert!(output.status.success(), "{words:?}: {}\n{stdout}{stderr}", output.status);
        Self { file, truth: Truth::parse(stdout.lines()), output, _scratch: scratch }
    }
}

impl Source for Recording {
    fn options(&self) -> [String; 2] {
        self.file.options()
    }
}
