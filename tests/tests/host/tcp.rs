//! Tokens and TLS on TCP, and clients that misbehave.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use memtrace_tests::{Daemon, Scratch, assert_fails, binary, command, http, memtrace, stdout_of};

use crate::daemon::leaking;

/// Makes `tls.crt` and `tls.key`, for these addresses.
pub(crate) fn certificate(scratch: &Scratch, addresses: &str) -> [String; 2] {
    let [certificate, key] = ["tls.crt", "tls.key"].map(|name| scratch.path(name));
    let mut openssl = command(&[
        "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-days",
        "2",
    ]);
    openssl.args([
        "-addext",
        &format!("subjectAltName={addresses}"),
        "-addext",
        "basicConstraints=critical,CA:FALSE",
    ]);
    stdout_of(openssl.args(["-out", &certificate, "-keyout", &key]));
    [certificate, key]
}

#[test]
fn tcp_takes_a_token_and_tracing_takes_another() {
    let (target, other, scratch) = (leaking(), leaking(), Scratch::default());
    let address = format!("127.0.0.1:{}", http::free_port());
    assert_fails(
        &mut command(&[&binary("memtraced"), "--pid", &target.pid(), "--listen", &address]),
        2,
        &["--token-file", "--no-auth"],
    );

    let [certificate, key] = certificate(&scratch, "IP:127.0.0.1");
    let control = scratch.path("control");
    fs::write(&control, "stronger\n").unwrap();
    let _daemon = Daemon::with(&target.pid(), |daemon| {
        daemon.args([
            "--listen",
            &address,
            "--control-token-file",
            &control,
            "--tls-cert",
            &certificate,
            "--tls-key",
            &key,
        ]);
        daemon.env("MEMTRACED_TOKEN", "secret");
    });
    let ask = |token: &str, words: &[&str]| {
        let mut client = memtrace(words);
        client.args(["--server", &address, "--tls-ca", &certificate]).env("MEMTRACE_TOKEN", token);
        client
    };
    assert_fails(&mut ask("guess", &["status"]), 1, &["MEMTRACE_TOKEN"]);
    assert!(stdout_of(&mut ask("secret", &["status"])).contains("volume-glibc"));
    assert_fails(&mut ask("secret", &["start", "--pid", &other.pid()]), 1, &["control token"]);
    stdout_of(&mut ask("stronger", &["start", "--pid", &other.pid()]));
    assert_fails(
        &mut memtrace(&["status", "--server", &format!("https://{address}")]),
        1,
        &["certificate"],
    );
}

#[test]
fn strangers_that_stall_or_send_garbage_are_dropped_and_hold_nobody_up() {
    let target = leaking();
    let [grpc, web] = [(); 2].map(|()| format!("127.0.0.1:{}", http::free_port()));
    let _daemon =
        Daemon::start(&target.pid(), &["--listen", &grpc, "--http", &web, "--token", "secret"]);
    let openings: [&[u8]; 4] =
        [b"", b"GET /metrics HTT", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &[0xff; 5000]];
    let connect = |index: usize| {
        let mut stream = TcpStream::connect([&grpc, &web][index % 2]).unwrap();
        // It may have been dropped already.
        let _ = stream.write_all(openings[index / 2 % 4]);
        stream
    };
    let strangers: Vec<_> = (0..400).map(connect).collect();

    let get = |path, token| http::get(&format!("http://{web}{path}"), token).0;
    assert_eq!(
        [
            get("/healthz", None),
            get("/metrics", None),
            get("/metrics", Some("guess")),
            get("/metrics", Some("secret"))
        ],
        [200, 401, 401, 200]
    );
    assert!(
        stdout_of(memtrace(&["status", "--server", &grpc]).env("MEMTRACE_TOKEN", "secret"))
            .contains("live")
    );
    for mut stream in strangers {
        stream.set_read_timeout(Some(std::time::Duration::from_secs(50))).unwrap();
        let ended = stream.read_to_end(&mut Vec::new());
        assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    }
}
