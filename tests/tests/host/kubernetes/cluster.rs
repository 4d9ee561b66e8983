//! A real control plane on loopback, inside a PID namespace.

use std::fs;
use std::process::Command;

use memtrace_tests::{Running, Sandbox, Scratch, command, http, program, stdout_of, wait_until};
use serde_json::{Value, json};

use crate::tcp::certificate;

/// Where a guest finds the API server. It is also the first address of the services' range.
pub(super) const SERVICE_ADDRESS: &str = "10.0.2.97";
/// The API server dials a kubelet by its node's name, and this one leads to a forwarded port.
pub(super) const NODE: &str = "localhost";

pub(super) struct Cluster {
    pub(super) sandbox: Sandbox,
    pub(super) scratch: Scratch,
    pub(super) port: u16,
    pub(super) api_server: Running,
    pub(super) others: Vec<Running>,
}

pub(super) fn server(name: &str) -> String {
    program(&format!("kubernetes-server-1.34/bin/{name}"))
}

pub(super) fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// Starts a server. Its path is given apart from its options, since only those are split at spaces.
pub(super) fn start(sandbox: &Sandbox, program: &str, options: &str) -> Running {
    Running::start(sandbox.command(&[&[program], &words(options)[..]].concat()))
}

impl Cluster {
    pub(super) fn start() -> Self {
        let (sandbox, scratch) = (Sandbox::default(), Scratch::default());
        let [port, client, peer] = [(); 3].map(|()| http::free_port());
        let [certificate, key] =
            certificate(&scratch, &format!("IP:127.0.0.1,IP:{SERVICE_ADDRESS}"));
        let tokens = scratch.path("tokens");
        fs::write(
            &tokens,
            format!("admin,admin,1,system:masters\nnode,system:node:{NODE},2,system:nodes\n"),
        )
        .unwrap();
        let [client, peer] = [client, peer].map(|port| format!("http://127.0.0.1:{port}"));
        let etcd = format!(
            "--data-dir {} --listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer}",
            scratch.path("etcd")
        );
        let api_server = format!(
            "--etcd-servers {client} --secure-port {port} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
             --endpoint-reconciler-type none --tls-cert-file {certificate} --tls-private-key-file {key}
             --token-auth-file {tokens} --authorization-mode Node,RBAC --service-cluster-ip-range 10.0.2.96/28
             --service-account-key-file {key} --service-account-signing-key-file {key}
             --service-account-issuer https://kubernetes.default.svc --kubelet-preferred-address-types Hostname"
        );
        let [etcd, api_server] =
            [(program("etcd/bin/etcd"), etcd), (server("kube-apiserver"), api_server)]
                .map(|(program, options)| start(&sandbox, &program, &options));
        let cluster = Self { sandbox, scratch, port, api_server, others: vec![etcd] };
        cluster.write_kubeconfig(
            &cluster.scratch.path("admin"),
            &format!("127.0.0.1:{port}"),
            "admin",
        );
        wait_until("the API server is ready", || {
            cluster.client("kubectl get --raw /readyz").output().unwrap().status.success()
        });
        cluster
    }

    pub(super) fn write_kubeconfig(&self, path: &str, address: &str, token: &str) {
        let authority = stdout_of(&mut command(&["base64", "-w0", &self.scratch.path("tls.crt")]));
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{ "name": "test", "cluster": { "server": format!("https://{address}"), "certificate-authority-data": authority } }],
            "users": [{ "name": "test", "user": { "token": token } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        });
        fs::write(path, config.to_string()).unwrap();
    }

    /// A line with `kubectl` or `helm`, as the administrator would type it.
    pub(super) fn client(&self, line: &str) -> Command {
        let tools = ["kubernetes-client-1.34/bin", "kubernetes-helm/bin"].map(program).join(":");
        let mut shell = command(&["sh", "-c", line]);
        shell.env("PATH", format!("{tools}:{}:/usr/bin:/bin", crate::config::deployed("")));
        shell.env("KUBECONFIG", self.scratch.path("admin")).env("HOME", self.scratch.path("home"));
        shell.current_dir(crate::config::deployed(".."));
        shell
    }

    pub(super) fn run(&self, line: &str) -> String {
        stdout_of(&mut self.client(line))
    }

    pub(super) fn apply(&self, object: &Value) {
        self.run(&format!("echo '{object}' | kubectl apply -f -"));
    }
}
