//! The README and the manual: their commands run, print what they are shown to print, and their links lead somewhere.

mod machine;
mod page;

use std::fs;

use memtrace_tests::{Cgroup, Running, binary, command, stdout_of};

use self::machine::Machine;
use self::page::Page;
use crate::tcp::certificate;
use crate::ui::sessions;

/// A command that does not end by itself has begun to work when it prints this.
const ENDLESS: [(&str, &str); 6] = [
    ("memtraced --all", "watching for processes"),
    ("memtraced --cgroup", "watching for processes"),
    ("memtraced ", "tracing pid"),
    ("memtrace ui", "http://127.0.0.1:"),
    ("memtrace watch", "\"levels\""),
    ("/Watch", "\"pid\""),
];
/// A command with one of these is about something that the test's machine lacks, so it may fail for that reason. The
/// worked cases and the tests of dumps, pods and TLS run such commands in earnest.
const ELSEWHERE: [&str; 7] =
    [" -i ", "--previous", "--pod", "--container", "--cgroup", "--server", " -- "];

pub(crate) fn in_docs(name: &str) -> String {
    format!("{}/../docs/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn work_through(title: &str) {
    let (cgroup, is_legacy) = Cgroup::place("memory", "case");
    let hierarchy = if is_legacy { "/sys/fs/cgroup/memory" } else { "/sys/fs/cgroup" };
    let own = cgroup.to_str().unwrap().strip_prefix(hierarchy).unwrap();
    let page = Page::read(&in_docs("cases.md")).section(title).replacing("/memtrace-case", own);
    Machine::start().follow(&page);
}

#[test]
fn the_case_of_a_cpp_leak() {
    work_through("A leak in C++");
}

#[test]
fn the_case_of_a_heap_that_has_already_grown() {
    work_through("A heap that has already grown");
}

#[test]
fn the_case_of_a_jvm() {
    work_through("A JVM that grows outside its heap");
}

#[test]
fn the_case_of_glibcs_arenas() {
    work_through("Memory that glibc keeps after free");
}

#[test]
fn the_case_of_python() {
    work_through("A Python dictionary that only grows");
}

#[test]
fn the_case_of_an_oom_kill() {
    work_through("A pod that was OOM-killed");
}

#[test]
fn the_readme_and_every_typed_command_work_on_pid_1234_also_with_grpcurl() {
    let mut machine = Machine::start();
    sessions(machine.directory());
    let [certificate, _] = certificate(machine.directory(), "DNS:localhost");
    fs::copy(certificate, machine.directory().path("company-ca.pem")).unwrap();
    fs::write(machine.directory().path("token"), "a-token-for-reading-only").unwrap();
    for directory in ["rootfs", "build"] {
        fs::create_dir(machine.directory().path(directory)).unwrap();
    }
    machine.start_as_1234("./sessions");

    let mut commands: Vec<String> = Page::all().flat_map(|page| page.commands()).collect();
    commands
        .retain(|it| ["memtrace ", "memtraced ", "grpcurl "].iter().any(|name| it.contains(name)));
    let program = |line: &str| {
        line.split(' ').find(|it| *it != "sudo" && !it.contains('=')).map(str::to_owned)
    };
    commands.retain(|it| {
        program(it).is_some_and(|it| ["memtrace", "memtraced", "grpcurl"].contains(&&*it))
    });
    // `stop` leaves nothing to ask about, and a daemon cannot start beside another.
    commands.sort_by_key(|it| (it.contains("memtrace stop"), it.clone()));
    commands.dedup();
    let (daemons, others): (Vec<_>, Vec<_>) =
        commands.iter().partition(|it| it.contains("memtraced "));
    assert!(daemons.len() > 5 && others.len() > 20, "{commands:#?}");
    daemons.into_iter().for_each(|line| try_out(&machine, line));
    machine.follow(&Page::read(&in_docs("../README.md")));
    others.into_iter().for_each(|line| try_out(&machine, line));
}

fn try_out(machine: &Machine, line: &str) {
    let may_fail = ELSEWHERE.iter().any(|word| line.contains(word));
    let mut running = Running::start(machine.command(line));
    if let Some((_, phrase)) = ENDLESS.iter().find(|(words, _)| line.contains(words)) {
        // Where its file is missing, `ui` says so in its first line, and ends.
        let first = running.read_until(if line.contains(" -i ") { "" } else { phrase });
        if first.contains(phrase) {
            return machine.interrupt(running);
        }
    }
    let said = running.read_to_end();
    let allowed: &[i32] = if may_fail { &[0, 1, 125, 127] } else { &[0] };
    assert!(running.finish().code().is_some_and(|code| allowed.contains(&code)), "{line}\n{said}");
}

#[test]
fn every_option_that_the_text_names_exists() {
    let mut count = 0;
    for code in Page::all().flat_map(|page| page.code()) {
        let words: Vec<&str> =
            code.split_whitespace().take_while(|it| !["--", "|", "#", "&&"].contains(it)).collect();
        let Some(start) = words.iter().position(|it| ["memtrace", "memtraced"].contains(it)) else {
            continue;
        };
        let is_ours = words[..start]
            .iter()
            .all(|it| ["sudo", "kubectl", "$"].contains(it) || it.contains('='));
        let options: Vec<&str> =
            words[start..].iter().copied().filter(|it| it.starts_with("--")).collect();
        if !is_ours || options.is_empty() || words.contains(&"COMMAND") {
            continue;
        }
        let mut help = command(&[&binary(words[start])]);
        help.args(
            (words[start] == "memtrace" && !words[start + 1].starts_with('-'))
                .then_some(words[start + 1]),
        );
        let help = stdout_of(help.arg("--help"));
        for option in options {
            assert!(help.split([' ', '\n', ',', '[']).any(|it| it == option), "{code}: {option}");
            count += 1;
        }
    }
    assert!(count > 0);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let broken: Vec<String> = Page::all().flat_map(|page| page.broken_links()).collect();
    assert!(broken.is_empty(), "{broken:#?}");
}
