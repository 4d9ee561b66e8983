//! `watch` and `record` on a real terminal, and `watch` in a pipe.

use std::process::Command;

use memtrace_tests::{
    Daemon, Running, Scratch, Source, command, memtrace, program, quoted, stdout_of, wait_until,
};
use serde_json::Value;

use crate::daemon::leaking;

struct Terminal(Scratch);

impl Terminal {
    fn run(command: &Command) -> Self {
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let line = words.map(|word| quoted(word.to_str().unwrap())).collect::<Vec<_>>().join(" ");
        let terminal = Self(Scratch::default());
        terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "140",
            "-y",
            "30",
            &format!("{line}; echo exited with $?; cat"),
        ]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        stdout_of(
            command(&["tmux", "-u", "-f", "/dev/null", "-S", &self.0.path("socket")])
                .args(arguments),
        )
    }

    fn wait_for(&self, phrases: &[&str]) {
        wait_until(&format!("the screen shows {phrases:?}"), || {
            let screen = self.tmux(&["capture-pane", "-p", "-J"]);
            screen.lines().any(|line| phrases.iter().all(|phrase| line.contains(phrase)))
        });
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = command(&["tmux", "-S", &self.0.path("socket"), "kill-server"]).output();
    }
}

#[test]
fn watch_drills_from_a_process_to_its_stacks_and_follows_them() {
    let mut target = leaking();
    let daemon = Daemon::exact(&target.pid());
    target.step();
    let terminal = Terminal::run(&daemon.ask(&["watch"]));
    terminal.wait_for(&["1000 B", "volume-glibc", &target.pid()]);
    terminal.tmux(&["send-keys", "Enter", "s"]);
    terminal.wait_for(&["volume-glibc", "by last second"]);
    target.step();
    terminal.wait_for(&["2.0 KiB", "many_blocks ← main"]);
    terminal.tmux(&["send-keys", "q"]);
    terminal.wait_for(&["exited with 0"]);
}

#[test]
fn piped_it_gives_a_json_line_each_second_until_the_daemon_stops() {
    let mut target = leaking();
    let daemon = Daemon::exact(&target.pid());
    target.step();
    let mut watch = Running::start(daemon.ask(&["watch"]));
    watch.read_until(r#""value":1000"#);
    let truth = target.step();
    let line: Value = serde_json::from_str(&watch.read_until(r#""value":2000"#)).unwrap();
    assert_eq!(line["stacks"][0]["value"], truth.0["many_blocks"]);
    target.finish();
    watch.read_until("exited");
    assert!(watch.finish().success());
}

#[test]
fn record_shows_progress_and_ends_with_a_summary() {
    let scratch = Scratch::default();
    let (file, target) = (scratch.path("out"), program("volume-glibc"));
    let terminal =
        Terminal::run(&memtrace(&["record", "-o", &file, "--", &target, "blocks", "10"]));
    terminal.wait_for(&["ready"]);
    terminal.tmux(&["send-keys", "Enter"]);
    terminal.wait_for(&["[memtrace", "1000 B held]"]);
    terminal.tmux(&["send-keys", "C-d"]);
    terminal.wait_for(&["1000 B  many_blocks"]);
    terminal.wait_for(&["To see it: memtrace flame -i"]);
}
