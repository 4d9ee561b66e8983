//! A reader's machine: a root shell with memtrace on its path. It has processes, a network, a socket and a data
//! directory of its own, so the manual's commands can run as they are written and reach nothing else.

use std::fs;
use std::path::Path;
use std::process::Command;

use memtrace_tests::{Running, Scratch, binary, command, program, quoted, stdout_of, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::in_docs;
use super::page::{Page, Step};

/// Where the manual has its reader work.
const DIRECTORY: &str = "/tmp/cases";
const SETUP: &str = "ip link set lo up && mkdir -p /var/lib/memtrace /var/cache/memtrace && \
    for it in /run /dev/shm /var/lib/memtrace /var/cache/memtrace; do mount -t tmpfs none $it; done && echo ready";

pub(super) struct Machine {
    shell: Running,
    scratch: Scratch,
    path: String,
}

impl Machine {
    pub(super) fn start() -> Self {
        let scratch = Scratch::default();
        stdout_of(&mut command(&["cp", "-r", &in_docs("cases/."), &scratch.path(".")]));
        stdout_of(&mut command(&["ln", "-s", "/usr/bin/env", &scratch.path("bin/sudo")]));
        let ours = Path::new(&binary("memtrace")).with_file_name("");
        let path = format!(
            "{}:{}:{}/grpcurl/bin:/usr/sbin:/usr/bin",
            scratch.path("bin"),
            ours.display(),
            program(".")
        );
        let mut shell = command(&[
            "unshare",
            "--pid",
            "--net",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "bash",
        ]);
        shell.current_dir(scratch.path(".")).env("PATH", &path).env("TZ", "UTC");
        let mut shell = Running::start(shell);
        shell.send(SETUP);
        shell.read_until("ready");
        Self { shell, scratch, path }
    }

    pub(super) fn directory(&self) -> &Scratch {
        &self.scratch
    }

    pub(super) fn start_as_1234(&mut self, program: &str) {
        self.shell.send(&format!(
            "echo 1233 > /proc/sys/kernel/ns_last_pid; {program} & echo started $!"
        ));
        assert_eq!(self.shell.read_until("started"), "started 1234");
    }

    /// Runs one line in another terminal of the machine.
    pub(super) fn command(&self, line: &str) -> Command {
        let script = format!("cd {} && exec env {line}", quoted(&self.scratch.path(".")));
        let mut entered = command(&[
            "nsenter",
            "-t",
            &self.shell.child_pid(),
            "-p",
            "-m",
            "-n",
            "bash",
            "-c",
            &script,
        ]);
        entered.env("PATH", &self.path);
        entered
    }

    /// Ends what [`Self::command`] has started.
    pub(super) fn interrupt(&self, mut running: Running) {
        kill(Pid::from_raw(running.child_pid().parse().unwrap()), Signal::SIGTERM).unwrap();
        running.finish();
    }

    /// Types each of a page's commands, and waits for what the page shows below it.
    ///
    /// Where a reader sleeps, this repeats the next command instead, until it prints what it should.
    pub(super) fn follow(&mut self, page: &Page) {
        let here = self.scratch.path(".").trim_end_matches("/.").to_owned();
        let steps = page.replacing(DIRECTORY, &here).steps();
        assert!(steps.iter().any(|step| !step.shown.is_empty()));
        for Step { command, shown } in steps.iter().filter(|it| !it.command.starts_with("sleep ")) {
            let output = self.scratch.path(&format!("output-{}", self.shell.lines.len()));
            let line = match command.strip_suffix('&') {
                Some(command) => format!("{command} > {} 2>&1 < /dev/null &", quoted(&output)),
                None => format!("{{ {command}; }} > {} 2>&1 < /dev/null;", quoted(&output)),
            };
            let (is_background, mut has_succeeded, mut last) =
                (command.ends_with('&'), false, String::new());
            wait_until(&format!("`{command}` prints what the manual shows"), || {
                if !(is_background && has_succeeded) {
                    self.shell.send(&format!("{line} echo status $?"));
                    has_succeeded = self.shell.read_until("status ") == "status 0";
                }
                let printed = fs::read_to_string(&output).unwrap_or_default();
                let lacking = shown
                    .iter()
                    .flat_map(|it| it.split('…'))
                    .find(|it| !shape(&printed).contains(&shape(it)));
                // A failing test prints this, and the last of it says what never came.
                let complaint = format!("`{command}` lacks {lacking:?} in:\n{printed}");
                if shape(&complaint) != std::mem::replace(&mut last, shape(&complaint)) {
                    println!("{complaint}");
                }
                has_succeeded && lacking.is_none()
            });
        }
    }
}

/// A text without what differs from run to run: its figures, their units, and the drawing around them. The number of
/// a source line stays.
fn shape(text: &str) -> String {
    let word = |word: &str| {
        let bare = word.trim_matches(|c: char| !c.is_alphanumeric());
        let is_source_line = bare
            .rsplit_once(':')
            .is_some_and(|(file, _)| file.contains('.') && file.ends_with(char::is_alphabetic));
        match bare.trim_end_matches("/s") {
            "" | "B" | "KiB" | "MiB" | "GiB" | "UTC" => None,
            _ if bare.contains(|c: char| c.is_ascii_digit()) && !is_source_line => {
                Some("#".to_owned())
            }
            _ => Some(bare.to_owned()),
        }
    };
    text.split_whitespace().filter_map(word).collect::<Vec<_>>().join(" ")
}
