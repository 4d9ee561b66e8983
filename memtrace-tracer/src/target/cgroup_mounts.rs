//! Finds a cgroup's directory. From inside a container that takes the host's mount: the one that the
//! chart provides, or else the one that the host's first process has.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::model::Pid;

pub(super) const MOUNTS: &str = "/sys/fs/cgroup";
const HOST_MOUNTS: &str = "/host/sys/fs/cgroup";
const INITS_MOUNTS: &str = "/proc/1/root/sys/fs/cgroup";
/// Kubernetes puts a container four levels down, and twice as far when it runs in a container itself.
const MAX_DEPTH: usize = 10;

/// The directory of the cgroup at `path`, and then each one above it. `mount` is the hierarchy's
/// directory among the mounts. `None` if the cgroup cannot be seen from here.
pub(super) fn directories(mount: &str, path: &str, is_container: bool) -> Option<Vec<PathBuf>> {
    let under = |top: PathBuf, root: PathBuf| {
        let own = resolve(root, path).filter(|own| !is_container || top.join(own).exists())?;
        Some(own.ancestors().map(|directory| top.join(directory)).collect())
    };
    let under_hosts = |mounts: &str| {
        let top = Path::new(mounts).join(mount);
        let root = namespace_root(&top)?;
        under(top, root)
    };
    under_hosts(HOST_MOUNTS)
        .or_else(|| under(Path::new(MOUNTS).join(mount), PathBuf::new()))
        .or_else(|| under_hosts(INITS_MOUNTS))
}

/// Follows a path of `/proc/PID/cgroup`, which starts at the `root` of our cgroup namespace, and may
/// lead out of that by `..`.
fn resolve(mut root: PathBuf, path: &str) -> Option<PathBuf> {
    for component in Path::new(path).components() {
        match component {
            Component::Normal(name) => root.push(name),
            Component::ParentDir => root.pop().then_some(())?,
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
    }
    Some(root)
}

/// Where our cgroup namespace begins under a mount of the host's. `None` if there is no such mount.
fn namespace_root(top: &Path) -> Option<PathBuf> {
    static ROOTS: Mutex<BTreeMap<PathBuf, Option<PathBuf>>> = Mutex::new(BTreeMap::new());
    let mut roots = ROOTS.lock().unwrap_or_else(PoisonError::into_inner);
    let find = || {
        let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own_paths: Vec<&str> =
            membership.lines().filter_map(|line| Some(line.split_once(":/")?.1)).collect();
        search(top, &own_paths, Pid::own())
    };
    roots.entry(top.to_owned()).or_insert_with(find).clone()
}

/// The kernel does not tell a namespace's root. So this looks for the directory from which one of our
/// `own_paths` leads to a cgroup that lists `pid`.
fn search(top: &Path, own_paths: &[&str], pid: Pid) -> Option<PathBuf> {
    let lists_us = |root: &&PathBuf| {
        let members = |own| fs::read_to_string(top.join(root).join(own).join("cgroup.procs"));
        own_paths.iter().flat_map(members).any(|text| text.lines().any(|it| it.parse() == Ok(pid)))
    };
    let children = |parent: &PathBuf| {
        let entries = fs::read_dir(top.join(parent)).into_iter().flatten().flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
        directories.map(|entry| parent.join(entry.file_name())).collect::<Vec<_>>()
    };
    // On a host with several hierarchies, the directory that holds their mounts is no cgroup.
    let first = top.join("cgroup.procs").exists().then(|| vec![PathBuf::new()]);
    let levels =
        std::iter::successors(first, |level| Some(level.iter().flat_map(children).collect()));
    levels.take(MAX_DEPTH).find_map(|level| level.iter().find(lists_us).cloned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_pods_cgroup_is_found_from_inside_a_cgroup_namespace() {
        let top = tempfile::tempdir().unwrap();
        for (cgroup, members) in [("", "1\n"), ("pods/a/web", "7\n"), ("pods/b/tracer", "8\n42\n")]
        {
            fs::create_dir_all(top.path().join(cgroup)).unwrap();
            fs::write(top.path().join(cgroup).join("cgroup.procs"), members).unwrap();
        }
        let root = search(top.path(), &[""], Pid(42)).unwrap();
        assert_eq!(resolve(root, "/../../a/web"), Some("pods/a/web".into()));
        assert_eq!(search(top.path(), &["pods/b/tracer"], Pid(42)), Some(PathBuf::new()));
        assert_eq!(resolve(PathBuf::new(), "/../../a/web"), None);
    }
}
