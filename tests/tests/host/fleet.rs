//! `--http`, as Prometheus and Go's pprof see it.

use std::fs;

use memtrace_tests::{
    Daemon, Running, Scratch, command, go_pprof, http, program, stdout_of, wait_until,
};

use crate::config::deployed;
use crate::daemon::leaking;

#[test]
fn prometheus_scrapes_it_and_promtool_accepts_the_metrics_and_rules() {
    let (mut target, scratch) = (leaking(), Scratch::default());
    let [ours, theirs] = [(); 2].map(|()| format!("127.0.0.1:{}", http::free_port()));
    let _daemon = Daemon::start(&target.pid(), &["--http", &ours, "--token", "secret"]);
    let truth = target.step();
    // The second and third jobs set a label that the metrics have too.
    let job = |name: &str, honor: bool, labels: &str| {
        format!(
            "{{job_name: {name}, honor_labels: {honor}, authorization: {{credentials: secret}}, \
             static_configs: [{{targets: ['{ours}'], labels: {{{labels}}}}}]}}"
        )
    };
    let jobs = [
        job("memtrace", false, ""),
        job("clashing", false, "workload: daemon"),
        job("honoring", true, "workload: daemon"),
    ];
    let config = format!(
        "{{global: {{scrape_interval: 1s}}, rule_files: ['{}'], scrape_configs: [{}]}}",
        deployed("alerts.yaml"),
        jobs.join(", ")
    );
    fs::write(scratch.path("config"), config).unwrap();
    let mut prometheus =
        command(&[&program("prometheus/usr/bin/prometheus"), "--web.listen-address", &theirs]);
    prometheus.args([
        "--config.file",
        &scratch.path("config"),
        "--storage.tsdb.path",
        &scratch.path("data"),
    ]);
    let _prometheus = Running::start(prometheus);
    for (job, label) in
        [("memtrace", "workload"), ("clashing", "exported_workload"), ("honoring", "workload")]
    {
        let query = format!("memtrace_heap_bytes%7Bjob=%22{job}%22%7D");
        wait_until("Prometheus has the figure", || {
            let answer = http::get(&format!("http://{theirs}/api/v1/query?query={query}"), None).1;
            answer.contains(&format!(r#""{label}":"volume-glibc""#))
                && answer.contains(&format!(r#","{}"]"#, truth.0["many_blocks"]))
        });
    }

    let promtool = program("prometheus/usr/bin/promtool");
    fs::write(
        scratch.path("metrics"),
        http::get(&format!("http://{ours}/metrics"), Some("secret")).1,
    )
    .unwrap();
    stdout_of(
        command(&[&promtool, "check", "metrics"])
            .stdin(fs::File::open(scratch.path("metrics")).unwrap()),
    );
    assert!(
        stdout_of(&mut command(&[&promtool, "check", "rules", &deployed("alerts.yaml")]))
            .contains("7 rules found")
    );
}

#[test]
fn go_pprof_fetches_the_heap_and_cpu_time() {
    let (mut target, address) = (leaking(), format!("127.0.0.1:{}", http::free_port()));
    let mut busy = Running::target(&[&program("volume-glibc"), "system-calls", "100000000000"]);
    let pids = format!("{},{}", busy.pid(), target.pid());
    let mut daemon =
        Daemon::spawn(&pids, |daemon| _ = daemon.args(["--http", &address, "--no-auth"]));
    daemon.process.read_until(&format!("tracing pid {}", target.pid()));
    let truth = target.step();
    let url = |path: &str| format!("http://{address}/debug/pprof/{path}");
    for (path, kind) in [
        ("heap".to_owned(), "inuse_space"),
        (format!("allocs?pid={}&since=1h", target.pid()), "alloc_space"),
    ] {
        let top = go_pprof(&["-top", "-unit=byte", &url(&path)]);
        assert!(
            top.contains(&format!("Type: {kind}"))
                && top.contains(&format!("of {}B total", truth.0["many_blocks"])),
            "{top}"
        );
    }
    busy.resume();
    assert!(go_pprof(&["-top", "-cum", &url("profile?seconds=3")]).contains("system_calls"));
    drop(busy);
    for (path, status, phrase) in [
        ("heap?sinse=1h", 400, "sinse"),
        ("heap?since=5", 400, "ambiguous"),
        ("heap?name=nobody", 404, "no trace matches"),
    ] {
        let answer = http::get(&url(path), None);
        assert!(answer.0 == status && answer.1.contains(phrase), "{answer:?}");
    }
}
