//! The manifest and `--kubernetes`, against a real API server and containerd.

mod cluster;
mod node;

use std::fs;

use memtrace_tests::{
    Browser, Daemon, Engine, Running, Source, binary, program, stdout_of, wait_until,
};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use self::cluster::{Cluster, NODE, words};
use crate::config::deployed;

const RENDER: &str =
    "helm template memtrace deploy/chart --namespace memtrace --set existingSecret=memtrace";

/// Containers in cgroups that are named as a kubelet's are.
struct Containerd<'a> {
    cluster: &'a Cluster,
    _daemon: Running,
    ids: Vec<String>,
}

impl<'a> Containerd<'a> {
    fn start(cluster: &'a Cluster) -> Self {
        let scratch = &cluster.scratch;
        scratch.copy(program("grow-glibc-static"), "root/grow");
        let config = format!(
            "version = 2\nroot = '{}'\ndisabled_plugins = ['io.containerd.grpc.v1.cri', 'io.containerd.internal.v1.opt']",
            scratch.path("containerd")
        );
        fs::write(scratch.path("containerd.toml"), config).unwrap();
        let script = format!(
            "mount -t tmpfs none /run && exec containerd --config {}",
            scratch.path("containerd.toml")
        );
        let mut daemon = Running::start(cluster.sandbox.command(&["sh", "-c", &script]));
        daemon.read_until("successfully booted");
        Self { cluster, _daemon: daemon, ids: Vec::new() }
    }

    /// Returns the container's ID.
    fn run(&mut self) -> String {
        let id = format!("{:032x}{:032x}", std::process::id(), self.ids.len());
        let root = self.cluster.scratch.path("root");
        let line = format!(
            "ctr run -d --null-io --cgroup /test-pod1-{id} --rootfs {root} {id} /grow 100 600"
        );
        stdout_of(&mut self.cluster.sandbox.command(&words(&line)));
        self.ids.push_mut(id).clone()
    }
}

impl Drop for Containerd<'_> {
    fn drop(&mut self) {
        for id in &self.ids {
            let _ =
                self.cluster.sandbox.command(&["ctr", "task", "delete", "--force", id]).output();
        }
    }
}

fn create_pod(cluster: &Cluster, name: &str, annotations: &Value) {
    let owner = json!({ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d4f", "uid": "1", "controller": true });
    cluster.apply(&json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": name, "namespace": "shop", "annotations": annotations, "labels": { "pod-template-hash": "5d4f" }, "ownerReferences": [owner] },
        "spec": { "nodeName": NODE, "containers": [{ "name": "app", "image": "grow" }] },
    }));
}

/// As a kubelet would.
fn report_container(cluster: &Cluster, pod: &str, id: &str) {
    let status = json!({ "name": "app", "containerID": format!("containerd://{id}"), "image": "grow", "imageID": "", "ready": true, "restartCount": 0 });
    let patch = json!({ "status": { "containerStatuses": [status] } });
    cluster.run(&format!(
        "kubectl -n shop patch pod {pod} --subresource status --type merge -p '{patch}'"
    ));
}

#[test]
fn pods_are_labelled_by_a_watch_that_the_manifests_rights_allow() {
    let cluster = Cluster::start();
    assert_eq!(
        cluster.run(RENDER),
        fs::read_to_string(deployed("kubernetes.yaml")).unwrap(),
        "render it again: {RENDER}"
    );
    cluster.run("kubectl create namespace memtrace && kubectl apply -f deploy/kubernetes.yaml");
    cluster.run("kubectl create namespace shop && kubectl -n shop create serviceaccount default");
    let kubeconfig = cluster.scratch.path("daemon");
    cluster.write_kubeconfig(
        &kubeconfig,
        &format!("127.0.0.1:{}", cluster.port),
        cluster.run("kubectl -n memtrace create token memtrace").trim(),
    );

    let mut containerd = Containerd::start(&cluster);
    let mut daemon = Daemon::launch(
        cluster.sandbox.command(&[&binary("memtraced"), "--kubernetes", "--node-name", NODE]),
        |daemon| {
            daemon.env("KUBECONFIG", &kubeconfig);
        },
    );
    daemon.process.read_until("has 0 containers");
    let pods = [
        ("shy", json!({ "memtrace/trace": "never" })),
        ("plain", json!({})),
        ("gated", json!({ "memtrace/gate": "true" })),
    ];
    for (name, annotations) in &pods {
        create_pod(&cluster, name, annotations);
        report_container(&cluster, name, &containerd.run());
    }
    let of = |pod: &str| {
        daemon
            .traces()
            .into_iter()
            .find(|trace| trace["pod"]["name"] == pod && trace["end"].is_null())
    };
    wait_until("two pods are traced", || of("plain").is_some() && of("gated").is_some());
    let labels = json!({ "namespace": "shop", "name": "plain", "container": "app", "workload": "web", "node": NODE });
    assert!(
        of("plain").unwrap()["pod"] == labels
            && of("gated").unwrap()["probes"] == "the gate"
            && of("shy").is_none()
    );

    let (_server, page) = crate::ui::serve(daemon.ask(&["ui", "--pod", "plain"]));
    let browser = Browser::open(Engine::Chromium, &page);
    browser.wait_for("#verdict", "in shop/plain");
    browser.wait_for("#account", "shop/plain");
    browser.click(".chip[name=pod]");
    browser.wait_for("#processes", "in shop/gated");
    drop(browser);

    for (annotation, is_gated) in [("false", false), ("true", true)] {
        cluster.run(&format!(
            "kubectl -n shop annotate pod gated --overwrite memtrace/gate={annotation}"
        ));
        wait_until("the annotation is followed", || {
            of("gated").is_some_and(|trace| (trace["probes"] == "the gate") == is_gated)
        });
    }

    let restarted = containerd.run();
    stdout_of(&mut cluster.sandbox.command(&[
        "ctr",
        "task",
        "delete",
        "--force",
        &containerd.ids[1],
    ]));
    report_container(&cluster, "plain", &restarted);
    wait_until("the successor is traced", || {
        of("plain").is_some_and(|trace| trace["container"] == restarted)
    });
    let previous =
        daemon.report(&["--namespace", "shop", "--pod", "pl*", "--container", "app", "--previous"]);
    assert!(
        previous.traces[0]["container"] == containerd.ids[1] && previous.under("leak_quietly") > 0
    );

    kill(Pid::from_raw(cluster.api_server.child_pid().parse().unwrap()), Signal::SIGKILL).unwrap();
    let (before, unknown) = (daemon.report(&["--pod", "gated"]).total, containerd.run());
    wait_until("a new container is traced all the same", || {
        daemon.traces().iter().any(|trace| trace["container"] == unknown)
    });
    assert!(daemon.report(&["--pod", "gated"]).total > before);
    daemon.process.read_until("Tracing goes on");
}
