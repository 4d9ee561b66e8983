//! A real container, with a libc and a debug file that the host does not have.

use std::fs;

use memtrace_tests::{Daemon, Running, Scratch, Source, command, program, stdout_of};
use serde_json::json;

use crate::names::{assert_fully_named, build_id_path};

const LIMIT: u64 = 200 << 20;

/// Takes the container and its cgroups away, however the test ends.
struct Container {
    state: String,
    id: String,
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = command(&["runc", "--root", &self.state, "delete", "--force", &self.id]).output();
    }
}

#[test]
fn a_container_on_overlayfs_is_seen_through_its_own_root() {
    assert_seen("--no-gate", "uprobe");
    assert_seen("--gate", "the gate");
}

fn assert_seen(option: &str, probes: &str) {
    let scratch = Scratch::default();
    let service = scratch.copy(program("names-bare"), "image/opt/service");
    scratch
        .copy(program("names.debug"), &format!("image/usr/lib/debug/{}", build_id_path(&service)));
    for library in stdout_of(&mut command(&["ldd", &service]))
        .split_whitespace()
        .filter(|word| word.starts_with('/'))
    {
        scratch.copy(library, &format!("image{library}"));
    }
    let container =
        Container { state: scratch.path("state"), id: format!("{:064x}", std::process::id()) };
    let namespaces = ["pid", "mount", "network", "ipc", "uts"].map(|kind| json!({ "type": kind }));
    let config = json!({
        "ociVersion": "1.0.2",
        "root": { "path": "root" },
        "mounts": [{ "destination": "/proc", "type": "proc", "source": "proc" }],
        "process": { "args": ["/opt/service"], "cwd": "/", "user": { "uid": 1000, "gid": 1000 } },
        "linux": {
            "namespaces": namespaces,
            "seccomp": { "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{ "names": ["kexec_load"], "action": "SCMP_ACT_KILL" }] },
            "resources": { "memory": { "limit": LIMIT } },
        },
    });
    fs::write(scratch.path("config.json"), config.to_string()).unwrap();
    let script = "mkdir layers root && mount -t tmpfs none layers && mkdir layers/upper layers/work && \
        mount -t overlay -o lowerdir=image,upperdir=layers/upper,workdir=layers/work none root && \
        exec runc --root \"$0\" run --pid-file pid \"$1\"";
    let mut runc =
        command(&["unshare", "--mount", "sh", "-c", script, &container.state, &container.id]);
    runc.current_dir(scratch.path("."));
    let mut target = Running::start(runc);
    target.read_until("ready");
    memtrace_tests::wait_until("runc has written the pid", || {
        fs::exists(scratch.path("pid")).unwrap()
    });

    let daemon = Daemon::start(&fs::read_to_string(scratch.path("pid")).unwrap(), &[option]);
    let truth = target.step();
    let report = daemon.report(&["--container", &container.id[..12]]);
    assert_fully_named(&report, &truth);
    assert_eq!(report.traces[0]["container"], container.id);
    let status = daemon.status();
    assert!(status.contains("limit 200.0 MiB") && status.contains(probes), "{status}");
    assert!(target.finish().success());
}
