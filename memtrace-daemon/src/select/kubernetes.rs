//! Which pod each container on this node belongs to, from a watch on the API server. What is known
//! stays known while that is away.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config, ResourceExt};
use memtrace_profile::trace::Pod;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Container {
    pub(super) pod: Pod,
    /// What `memtrace/trace` and `memtrace/gate` say, if anything.
    pub(super) trace: Option<bool>,
    pub(super) gate: Option<bool>,
}

/// By the container's ID, with its pod's UID.
type Containers = HashMap<String, (Option<String>, Container)>;

#[derive(Clone, Default)]
pub(crate) struct Pods {
    containers: Arc<Mutex<Containers>>,
    has_changed: Arc<AtomicBool>,
}

impl Pods {
    pub(super) fn watch(node: Option<String>) -> Result<Self> {
        let node = match node {
            Some(node) => node,
            None => std::fs::read_to_string("/proc/sys/kernel/hostname")?.trim().to_lowercase(),
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client =
            runtime.block_on(async { anyhow::Ok(Client::try_from(Config::infer().await?)?) });
        let client = client.context(
            "--kubernetes finds no cluster to connect to. Run memtraced in a pod, or set \
             KUBECONFIG",
        )?;
        let pods = Self::default();
        let watched = pods.clone();
        thread::Builder::new()
            .name("kubernetes".into())
            .spawn(move || runtime.block_on(watched.follow(client, &node)))?;
        Ok(pods)
    }

    pub(super) fn container(&self, id: &str) -> Option<Container> {
        self.lock().get(id).map(|(_, container)| container.clone())
    }

    /// The pod of the container with this ID.
    pub(crate) fn pod(&self, id: &str) -> Option<Pod> {
        self.container(id).map(|container| container.pod)
    }

    pub(super) fn take_change(&self) -> bool {
        self.has_changed.swap(false, SeqCst)
    }

    fn lock(&self) -> MutexGuard<'_, Containers> {
        self.containers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn follow(&self, client: Client, node: &str) {
        let on_node = watcher::Config::default().fields(&format!("spec.nodeName={node}"));
        let mut events =
            std::pin::pin!(watcher(Api::<v1::Pod>::all(client), on_node).default_backoff());
        let (mut listed, mut is_away) = (Containers::new(), false);
        while let Some(event) = events.next().await {
            let was_away = is_away;
            is_away = event.is_err() || was_away && matches!(event, Ok(watcher::Event::Init));
            match event {
                Err(error) if !was_away => {
                    tracing::warn!(
                        "cannot watch the pods of node {node}: {error}. Tracing goes on, and new pods get their labels later"
                    );
                }
                Err(_) => {}
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(pod)) => listed.extend(containers(&pod)),
                Ok(watcher::Event::InitDone) => {
                    tracing::info!("node {node} has {} containers", listed.len());
                    *self.lock() = std::mem::take(&mut listed);
                }
                Ok(watcher::Event::Apply(pod)) => self.replace(&pod, containers(&pod)),
                Ok(watcher::Event::Delete(pod)) => self.replace(&pod, Containers::new()),
            }
            self.has_changed.store(true, SeqCst);
        }
    }

    fn replace(&self, pod: &v1::Pod, containers: Containers) {
        let mut all = self.lock();
        all.retain(|_, (uid, _)| *uid != pod.metadata.uid);
        all.extend(containers);
    }
}

fn containers(pod: &v1::Pod) -> Containers {
    let switch = |annotation: &str, [on, off]: [&str; 2]| {
        let value = pod.annotations().get(annotation)?.trim().to_lowercase();
        if value != on && value != off {
            tracing::warn!(
                "pod {} has the annotation {annotation}: {value:?}, which is not valid and is \
                 ignored. Set it to {on} or {off}",
                pod.name_any()
            );
        }
        (value == on || value == off).then_some(value == on)
    };
    let (trace, gate) =
        (switch("memtrace/trace", ["always", "never"]), switch("memtrace/gate", ["true", "false"]));
    let lists = pod.status.iter().flat_map(|status| {
        [
            &status.container_statuses,
            &status.init_container_statuses,
            &status.ephemeral_container_statuses,
        ]
    });
    let known = lists.flatten().flatten().filter_map(|status| {
        let (_runtime, id) = status.container_id.as_ref()?.split_once("://")?;
        let place = Pod {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            container: status.name.clone(),
            workload: workload(pod),
            node: pod.spec.as_ref()?.node_name.clone()?,
        };
        Some((id.to_owned(), (pod.uid(), Container { pod: place, trace, gate })))
    });
    known.collect()
}

/// From names alone, which spares the daemon the right to read ReplicaSets and Jobs.
fn workload(pod: &v1::Pod) -> String {
    let Some(owner) = pod.owner_references().iter().find(|owner| owner.controller == Some(true))
    else {
        return pod.name_any();
    };
    let is_generated = |suffix: &str| match &*owner.kind {
        "ReplicaSet" => pod.labels().get("pod-template-hash").is_some_and(|hash| hash == suffix),
        // A CronJob adds the minute that it is run for.
        "Job" => suffix.len() >= 8 && suffix.bytes().all(|byte| byte.is_ascii_digit()),
        _ => false,
    };
    match owner.name.rsplit_once('-') {
        _ if owner.kind == "Node" => pod.name_any(),
        Some((name, suffix)) if is_generated(suffix) => name.to_owned(),
        _ => owner.name.clone(),
    }
}
