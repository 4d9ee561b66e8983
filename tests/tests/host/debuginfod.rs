//! Names from debuginfod: supplements, servers that fail, the cache, and a company's own authority.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use memtrace_tests::{
    Daemon, DebugServer, Health, PrivateTls, Recording, Running, Scratch, Source, command, http,
    text, wait_until,
};

use crate::dwarf::{assert_named, build, dwz, frames, run, true_frames};
use crate::names::build_id;

/// Strips a program. Returns its build ID and its debug file, which is in the directory `served`.
fn strip(scratch: &Scratch, service: &str) -> (String, String) {
    let debug_file = scratch.path("served/service.debug");
    run(scratch, &["objcopy", "--only-keep-debug", service, &debug_file]);
    run(scratch, &["strip", service]);
    (build_id(service), debug_file)
}

fn record(service: &str, url: &str, cache: &str, adjust: impl FnOnce(&mut Command)) -> Recording {
    let options = ["--debug-cache", cache];
    Recording::with(&options, &[service], |record| adjust(record.env("DEBUGINFOD_URLS", url)))
}

/// Starts the real server on the directory `served`. Returns once it has these build IDs.
pub(crate) fn serve(scratch: &Scratch, build_ids: &[&str]) -> (Running, String) {
    let (port, served) = (http::free_port().to_string(), scratch.path("served"));
    // In a database in memory, a request can lock a table, and the scan then skips that file.
    let index = scratch.path("index.sqlite");
    let server = command(&["debuginfod", "--port", &port, "--database", &index, "-F", &served]);
    let (server, url) = (Running::start(server), format!("http://127.0.0.1:{port}"));
    wait_until("debuginfod has the files", || {
        let has = |id: &&str| http::get(&format!("{url}/buildid/{id}/debuginfo"), None).0 == 200;
        TcpStream::connect(format!("127.0.0.1:{port}")).is_ok() && build_ids.iter().all(has)
    });
    (server, url)
}

#[test]
fn a_supplement_is_fetched_for_a_local_debug_file_and_for_a_fetched_one() {
    let scratch = Scratch::default();
    let service = build(&scratch, &[]);
    let supplement = dwz(&scratch, &service, "/usr/lib/debug/.dwz/depot.debug", &[]);
    scratch.copy(&supplement, "served/depot.debug");
    let unstripped = scratch.copy(&service, "bin/unstripped");
    let (id, _) = strip(&scratch, &service);
    let (_server, url) = serve(&scratch, &[&id, &build_id(&supplement)]);
    assert_named(&record(&unstripped, &url, &scratch.path("first-cache"), |_| {}));
    assert_named(&record(&service, &url, &scratch.path("second-cache"), |_| {}));
}

#[test]
fn a_fetch_that_failed_is_tried_again_and_the_frames_are_named_anew() {
    let scratch = Scratch::default();
    let service = build(&scratch, &[]);
    let (id, debug_file) = strip(&scratch, &service);
    let server = DebugServer::start([(id.clone(), debug_file)], Health::Unavailable);
    let mut target = Running::target(&[&service]);
    let mut daemon =
        Daemon::with(&target.pid(), |daemon| _ = daemon.env("DEBUGINFOD_URLS", server.url()));
    let truth = target.step();
    assert!(daemon.process.read_until("cannot fetch a debug file").contains("503"));
    server.set_health(Health::BreaksOff);
    daemon.process.read_until("the download broke off");
    assert_eq!(frames(&daemon.report(&[])), []);

    server.set_health(Health::Up);
    wait_until("the frames have names", || frames(&daemon.report(&[])) == true_frames(&truth));
    let cached = fs::read_dir(format!("{}/debuginfod", daemon.data_dir)).unwrap();
    let names: Vec<_> = cached.map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(names, [format!("{id}.debuginfod").as_str()]);
}

#[test]
fn the_cache_spares_downloads_and_drops_the_file_that_was_used_least_recently() {
    let scratches = [(); 3].map(|()| Scratch::default());
    let services = scratches.each_ref().map(|scratch| build(scratch, &["-Wl,--build-id=uuid"]));
    let files = [0, 1, 2].map(|index| strip(&scratches[index], &services[index]));
    let limit = fs::metadata(&files[0].1).unwrap().len() * 5 / 2;
    let server = DebugServer::start(files, Health::Up);
    let (cache, bystander) = (scratches[0].path("cache"), scratches[0].path("cache/notes"));
    fs::write(&bystander, "").unwrap();
    let record = |service: &str, limit: u64| {
        let options = ["--debug-cache", &cache, "--debug-cache-size", &limit.to_string()];
        Recording::with(&options, &[service], |it| _ = it.env("DEBUGINFOD_URLS", server.url()))
    };
    for (index, downloads) in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)] {
        assert_named(&record(&services[index], limit));
        assert_eq!(server.requests(Health::Up), downloads);
        let files = fs::read_dir(&cache).unwrap().map(|file| file.unwrap().metadata().unwrap());
        assert!(files.map(|file| file.len()).sum::<u64>() <= limit);
    }
    assert!(fs::exists(bystander).unwrap());
    let log = text(&record(&services[2], 1000).output.stderr);
    assert!(log.contains("Raise --debug-cache-size"), "{log}");
}

#[test]
fn a_server_with_a_private_authority_is_trusted_once_that_is_named() {
    let scratch = Scratch::default();
    let service = build(&scratch, &[]);
    let server = DebugServer::start([strip(&scratch, &service)], Health::Up);
    let (tls, cache) = (PrivateTls::before(&server.url()), scratch.path("cache"));
    let refused = record(&service, &tls.url, &cache, |_| {});
    let log = text(&refused.output.stderr);
    assert!(log.contains("set SSL_CERT_FILE") && server.requests(Health::Up) == 0, "{log}");
    assert_named(&record(&service, &tls.url, &cache, |it| {
        _ = it.env("SSL_CERT_FILE", &tls.authority)
    }));
}
