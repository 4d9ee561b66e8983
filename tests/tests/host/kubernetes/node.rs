//! The chart on a real node, in QEMU. `cargo xtask kubernetes` builds what this needs, and runs it.

use memtrace_tests::{Running, Tree, command, http, program, stdout_of, wait_until};
use serde_json::json;

use super::cluster::{Cluster, NODE, SERVICE_ADDRESS, server, start, words};

fn boot(cluster: &mut Cluster) -> Running {
    let [admin, certificate, key, guest] =
        ["admin", "tls.crt", "tls.key", "guest"].map(|name| cluster.scratch.path(name));
    let common = format!("--kubeconfig {admin} --secure-port 0 --leader-elect=false");
    let controller = format!(
        "{common} --root-ca-file {certificate} --service-account-private-key-file {key} --node-monitor-grace-period 10m"
    );
    for (name, options) in [("kube-scheduler", common), ("kube-controller-manager", controller)] {
        cluster.others.push(start(&cluster.sandbox, &server(name), &options));
    }
    cluster.write_kubeconfig(
        &cluster.scratch.path("guest/root/etc/kubeconfig"),
        SERVICE_ADDRESS,
        "node",
    );
    let (port, script) = (http::free_port(), concat!(env!("CARGO_MANIFEST_DIR"), "/node/build"));
    stdout_of(&mut command(&[script, &guest, &program("."), &port.to_string()]));
    let network = format!(
        "user,model=virtio-net-pci,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:{port},\
         guestfwd=tcp:{SERVICE_ADDRESS}:443-cmd:busybox nc 127.0.0.1 {}",
        cluster.port
    );
    let qemu = format!(
        "qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3072 -nodefaults -display none -no-reboot -serial stdio
         -kernel {guest}/kernel -initrd {guest}/initramfs -drive file={guest}/disk,format=raw,if=virtio"
    );
    let mut qemu = cluster.sandbox.command(&words(&qemu));
    qemu.args(["-nic", &network, "-append", "console=ttyS0 quiet mitigations=off panic=-1"]);
    let mut node = Running::start(qemu);
    node.read_until("Successfully registered node");
    node
}

#[test]
fn the_flamegraphs_of_oom_killed_pods_are_waiting() {
    let mut cluster = Cluster::start();
    let _node = boot(&mut cluster);
    cluster.run("helm install memtrace deploy/chart --namespace memtrace --create-namespace --set image.pullPolicy=Never");
    cluster.run("kubectl -n memtrace rollout status daemonset/memtrace --timeout 8m && kubectl create namespace shop");
    wait_until("the namespace is ready", || {
        cluster
            .client("kubectl -n shop get serviceaccount default")
            .output()
            .unwrap()
            .status
            .success()
    });

    let pods = [
        ("quiet", "leak_quietly", json!({}), "/usr/bin/grow 700 600"),
        ("busy", "leak_busily", json!({ "memtrace/gate": "true" }), "/usr/bin/grow 700 600 busy"),
    ];
    let spill = ("spill", "", json!({}), "/usr/bin/grow 700 600 /cache/spill");
    for (name, _, annotations, line) in pods.iter().chain([&spill]) {
        let container = json!({
            "name": "app", "image": "grow:1", "imagePullPolicy": "Never", "command": words(line),
            "resources": { "limits": { "memory": "48Mi" } }, "securityContext": { "runAsUser": 1000 },
            "volumeMounts": [{ "name": "cache", "mountPath": "/cache" }],
        });
        cluster.apply(&json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": { "name": name, "namespace": "shop", "annotations": annotations },
            "spec": { "containers": [container], "volumes": [{ "name": "cache", "emptyDir": { "medium": "Memory" } }] },
        }));
    }
    let await_restart = |name: &str| {
        let restarts = format!(
            "kubectl -n shop get pod {name} -o 'jsonpath={{.status.containerStatuses[0].restartCount}}'"
        );
        wait_until("the pod has been restarted", || {
            cluster.run(&restarts).parse().is_ok_and(|count: u32| count > 0)
        });
    };
    wait_until("a live pod is explained", || {
        let output = cluster.client("kubectl memtrace explain quiet -n shop").output().unwrap();
        let text = memtrace_tests::text(&output.stdout);
        text.contains("container app in shop/quiet")
            && text.contains("working set")
            && text.contains("malloc (glibc")
    });
    await_restart("spill");
    eprintln!("{}", cluster.run("kubectl memtrace explain spill -n shop --previous"));
    let tree = Tree::parse(
        &cluster.run("kubectl memtrace explain spill -n shop --previous --format json"),
    );
    assert!(
        tree.subject["end"]["reason"] == "oom_killed" && tree.limit_bytes == Some(48 << 20),
        "{tree:#?}"
    );
    let finding = tree.finding("shared_file");
    assert!(
        finding["name"] == "/cache/spill" && finding["bytes"].as_u64() > Some(40 << 20),
        "{tree:#?}"
    );

    for (name, function, ..) in pods {
        await_restart(name);
        let status = cluster.run(&format!("kubectl memtrace status {name} -n shop"));
        eprintln!("{status}");
        assert!(status.contains(&format!("on node {NODE}")) && status.contains("limit 48.0 MiB"));
        assert_eq!(status.contains("through the gate"), name == "busy");
        let svg = cluster.run(&format!("kubectl memtrace flame {name} -n shop --previous"));
        assert!(svg.contains(function) && svg.contains(&format!("in shop/{name}")), "{svg}");
        let report = cluster
            .run(&format!("kubectl memtrace export {name} -n shop --previous --format json"));
        let report: memtrace_tests::Report = serde_json::from_str(&report).unwrap();
        assert!(
            report.under(function) > 10 << 20
                && !report.in_bursts
                && report.traces[0]["end"]["reason"] == "oom_killed"
        );
    }
}
