//! A PostgreSQL server for the tests that look at one.

use memtrace_tests::{Running, Sandbox, Scratch, program, stdout_of};

/// The server of a new database in `scratch`, and a `psql` that is connected to it.
pub(crate) fn start(sandbox: &Sandbox, scratch: &Scratch) -> (Running, Running) {
    let (data, tools) = (scratch.path("data"), program("postgresql/bin"));
    // The server refuses to run as root. In a user namespace it is nobody, and can still read root's files.
    let as_nobody = |words: &[&str]| {
        let mut command = sandbox.command(&["unshare", "--map-user=65534", "--map-group=65534"]);
        command.arg(format!("{tools}/{}", words[0])).args(&words[1..]);
        command
    };
    stdout_of(&mut as_nobody(&["initdb", "--no-sync", "-U", "test", &data]));
    let mut server = Running::start(as_nobody(&["postgres", "-D", &data, "-k", &data, "-h", ""]));
    server.read_until("ready to accept connections");
    let client = Running::start(as_nobody(&["psql", "-h", &data, "-U", "test", "-At", "postgres"]));
    (server, client)
}
