//! A process that a test has started, and whose lines it reads. It dies with the test.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::Code;

/// Only a test that has failed waits this long, even under emulation.
fn patience() -> Duration {
    let seconds = std::env::var("MEMTRACE_TEST_PATIENCE").map_or(300, |text| text.parse().unwrap());
    Duration::from_secs(seconds)
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + patience();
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

pub fn descriptor_count(pid: &str) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// What each function holds, by the program's own account.
#[derive(Clone, Debug, Default)]
pub struct Truth(pub BTreeMap<String, u64>);

impl Truth {
    pub fn parse<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        let mut truth = Self::default();
        for (function, bytes) in
            lines.filter_map(|line| line.strip_prefix("truth ")?.split_once(' '))
        {
            *truth.0.entry(function.to_owned()).or_default() += bytes.parse::<u64>().unwrap();
        }
        truth
    }

    /// Removes a figure that the test compares in a way of its own, such as a count of calls.
    pub fn take(&mut self, name: &str) -> u64 {
        self.0.remove(name).unwrap_or_else(|| panic!("the program did not tell `{name}`"))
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
            let Ok(line) = self.incoming.recv_timeout(patience()) else {
                panic!("`{phrase}` never came, after:\n{}", self.lines.join("\n"));
            };
            self.lines.push(line.clone());
            if line.contains(phrase) {
                return line;
            }
        }
    }

    /// Waits until it has closed its output, and returns all that it has ever printed.
    pub fn read_to_end(&mut self) -> String {
        loop {
            match self.incoming.recv_timeout(patience()) {
                Ok(line) => self.lines.push(line),
                Err(RecvTimeoutError::Disconnected) => return self.lines.join("\n"),
                Err(RecvTimeoutError::Timeout) => {
                    panic!("the output never ended, after:\n{}", self.lines.join("\n"))
                }
            }
        }
    }

    /// Lets a target do its next piece of work. Returns all that it has told so far.
    pub fn step(&mut self) -> Truth {
        self.resume();
        self.read_until("done");
        self.truth()
    }

    /// All that a target has told so far.
    pub fn truth(&self) -> Truth {
        Truth::parse(self.lines.iter().map(String::as_str))
    }

    pub fn resume(&mut self) {
        self.send("");
    }

    pub fn send(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Keeps it from seeing `work` until that is over.
    pub fn stopped_during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.signal(Signal::SIGSTOP);
        wait_until("all its threads have stopped", || {
            let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
            let mut statuses =
                threads.flat_map(|task| fs::read_to_string(task.path().join("status")));
            statuses.all(|status| status.contains("State:\tT"))
        });
        let outcome = work();
        self.signal(Signal::SIGCONT);
        outcome
    }

    /// Waits until each of its threads waits in a system call, and so has left its memory as it will stay.
    pub fn wait_until_asleep(&self) {
        wait_until("all its threads sleep", || {
            let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
            let mut statuses =
                threads.flat_map(|task| fs::read_to_string(task.path().join("status")));
            statuses.all(|status| status.contains("State:\tS"))
        });
    }

    /// A copy of all its code that comes from files.
    pub fn code(&self) -> Code {
        Code::of(&self.pid())
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Ends its input, and waits for it to exit.
    pub fn finish(&mut self) -> ExitStatus {
        self.child.stdin = None;
        wait_until("a process exits", || self.has_exited());
        self.child.wait().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
