//! A process that a test has started, and whose lines it reads. It dies with the test.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Only a test that has failed waits this long, even under emulation.
const PATIENCE: Duration = Duration::from_secs(300);

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let begun = Instant::now();
        if condition() {
            return;
        }
        assert!(begun < deadline, "timed out waiting until {what}");
        // A costly check must not starve what it waits for.
        thread::sleep(begun.elapsed().clamp(Duration::from_millis(20), Duration::from_secs(1)));
    }
}

/// A figure of `/proc/PID/status`.
pub fn status_bytes(pid: &str, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024
}

/// What each function holds, by the program's own account.
#[derive(Debug, Default)]
pub struct Truth(pub BTreeMap<String, u64>);

impl Truth {
    pub(crate) fn parse<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        let mut truth = Self::default();
        for (function, bytes) in
            lines.filter_map(|line| line.strip_prefix("truth ")?.split_once(' '))
        {
            *truth.0.entry(function.to_owned()).or_default() += bytes.parse::<u64>().unwrap();
        }
        truth
    }
}

pub struct Running {
    child: Child,
    incoming: Receiver<String>,
    /// Standard output and standard error, as far as they have been read.
    pub lines: Vec<String>,
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let child = command
            .stdin(Stdio::piped())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .unwrap();
        let (sender, incoming) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(reader)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Self { child, incoming, lines: Vec::new() }
    }

    /// Starts one of the test programs, and waits until it is ready.
    pub fn target(words: &[&str]) -> Self {
        let mut target = Self::start(crate::command(words));
        target.read_until("ready");
        target
    }

    pub fn pid(&self) -> String {
        self.child.id().to_string()
    }

    /// For a wrapper such as `unshare`: the ID, outside, of what it runs.
    pub fn child_pid(&self) -> String {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid()));
        children.unwrap().trim().to_owned()
    }

    /// Returns the next line that holds `phrase`.
    pub fn read_until(&mut self, phrase: &str) -> String {
        loop {
            let Ok(line) = self.incoming.recv_timeout(PATIENCE) else {
                panic!("`{phrase}` never came, after:\n{}", self.lines.join("\n"));
            };
            self.lines.push(line.clone());
            if line.contains(phrase) {
                return line;
            }
        }
    }

    /// Lets a target do its next piece of work. Returns all that it has told so far.
    pub fn step(&mut self) -> Truth {
        self.resume();
        self.read_until("done");
        Truth::parse(self.lines.iter().map(String::as_str))
    }

    pub fn resume(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Keeps it from seeing `work` until that is over.
    pub fn stopped_during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.signal(Signal::SIGSTOP);
        let outcome = work();
        self.signal(Signal::SIGCONT);
        outcome
    }

    /// The bytes of all its code that comes from files.
    pub fn code(&self) -> Vec<u8> {
        let memory = File::open(format!("/proc/{}/mem", self.pid())).unwrap();
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid())).unwrap();
        let ranges = maps.lines().filter(|line| {
            line.contains(" r-xp ") && line.contains('/') && !line.contains("memtrace-gate")
        });
        let read = |line: &str| {
            let [start, end] = [0, 1].map(|part| {
                u64::from_str_radix(line.split(['-', ' ']).nth(part).unwrap(), 16).unwrap()
            });
            let mut bytes = vec![0; (end - start) as usize];
            memory.read_exact_at(&mut bytes, start).unwrap();
            bytes
        };
        ranges.flat_map(read).collect()
    }

    /// Ends its input, and waits for it to exit.
    pub fn finish(&mut self) -> ExitStatus {
        self.child.stdin = None;
        wait_until("a process exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
