//! What only the host's tier can afford of cgroups. `kernel/charges.rs` has the rest, for both versions.

use std::fs;

use memtrace_tests::{
    Cgroup, Running, Sandbox, Tree, assert_fails, assert_near, binary, command, memtrace, program,
};

const MIB: u64 = 1 << 20;

#[test]
fn a_pile_of_workers_counts_their_shared_pages_once_and_half_of_them_give_back_half() {
    let cgroup = Cgroup::with_limit("workers", 1 << 30);
    let script = "
import os, sys, time
shared = b'x' * (20 << 20)
reader, writer = os.pipe()
def work():
    own = b'y' * (8 << 20); os.write(writer, b'.'); sys.stdin.read(); os._exit(0)
children = [os.fork() or work() for _ in range(11)]
for _ in children: os.read(reader, 1)
print('ready', *children, flush=True)
while True:
    try: os.wait()
    except ChildProcessError: break";
    let mut pool = Running::start(command(&cgroup.joining(&["/usr/bin/python3", "-c", script])));
    let children: Vec<String> =
        pool.read_until("ready").split(' ').skip(1).map(str::to_owned).collect();
    let tree = cgroup.explain();
    tree.assert_explained();
    assert_near(tree.total("malloc_in_use"), (20 + 11 * 8) * MIB, 0.1);
    let finding = tree.finding("workers");
    assert_eq!(finding["count"], 12);

    memtrace_tests::stdout_of(command(&["sh", "-c", r#"kill "$@""#, "kill"]).args(&children[..6]));
    memtrace_tests::wait_until("six are left", || {
        cgroup.explain().parts.iter().filter(|it| it.kind == "process").count() == 6
    });
    assert_near(
        tree.bytes - cgroup.explain().bytes,
        finding["returnable_bytes"].as_u64().unwrap(),
        0.15,
    );
    pool.finish();
}

#[test]
fn with_no_selection_the_cgroups_are_ranked() {
    let [small, large] =
        ["small.service", "large.service"].map(|name| Cgroup::with_limit(name, 200 * MIB));
    let sandbox = Sandbox::default();
    let census = program("census-glibc");
    let _targets = [(&small, "20"), (&large, "60")]
        .map(|(cgroup, size)| sandbox.target(&cgroup.joining(&[&census, "full-of-pages", size])));
    let tree = Tree::from(&mut sandbox.command(&[&binary("memtrace"), "explain"]));
    let ours: Vec<&Tree> =
        tree.parts.iter().filter(|part| part.name.ends_with(".service")).collect();
    assert!(ours.len() == 2 && ours[0].name.ends_with("large.service"), "{tree:#?}");
    assert_near(ours[0].working_set_bytes.unwrap(), 62 * MIB, 0.05);
    assert_eq!(ours[1].limit_bytes, Some(200 * MIB));
}

#[test]
fn what_cannot_be_explained_gets_its_cause_and_a_remedy() {
    assert_fails(&mut memtrace(&["explain", "--pid", "4194303"]), 1, &["no process with pid"]);
    assert_fails(
        &mut memtrace(&["explain", "--cgroup", "/no/such"]),
        1,
        &["is no cgroup", "/proc/PID/cgroup"],
    );
    assert_fails(&mut memtrace(&["explain", "--cgroup", "/"]), 1, &["leave out --cgroup"]);
    let sandbox = Sandbox::default();
    assert_fails(
        &mut sandbox.command(&[&binary("memtrace"), "explain", "--pod", "web"]),
        1,
        &["--kubernetes"],
    );

    // The program may lie where another user cannot reach it, so it is run through a descriptor.
    let target = Running::target(&[&program("census-glibc"), "peak", "1"]);
    let mut nobody = command(&[
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "/proc/self/fd/0",
        "explain",
        "--pid",
        &target.pid(),
    ]);
    assert_fails(
        nobody.stdin(fs::File::open(binary("memtrace")).unwrap()),
        1,
        &["may not read the memory", "sudo"],
    );
}

#[test]
fn a_hostile_name_stays_text() {
    let script = "
import os
os.write(os.memfd_create('\\x1b[2J\\u202e'), bytes(20 << 20)); print('ready', flush=True); input()";
    let target = Running::target(&["/usr/bin/python3", "-c", script]);
    let text = memtrace_tests::stdout_of(&mut memtrace(&["explain", "--pid", &target.pid()]));
    assert!(
        text.contains("The file memfd:\u{fffd}[2J\u{fffd} takes 20.0 MiB")
            && !text.contains('\x1b'),
        "{text}"
    );
}
