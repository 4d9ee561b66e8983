//! A cgroup as a user names it, on a host with cgroups of version 1, version 2 or both.

use std::path::{Path, PathBuf};

use memtrace_tracer::unescape_mount;
use procfs_core::process::MountInfo;

/// One cgroup, with all that lie below it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Subtree {
    hierarchy: Hierarchy,
    path: PathBuf,
}

#[derive(Debug, PartialEq, Eq)]
enum Hierarchy {
    /// The user gave a bare path, which means that path in every hierarchy.
    Any,
    /// The one hierarchy of version 2.
    Unified,
    /// A hierarchy of version 1. Its mount options list its controllers, or its `name=`.
    Legacy { options: Vec<String> },
}

impl Hierarchy {
    /// The hierarchy that a mount shows, or `None` if it is another kind of file system.
    fn of(mount: &MountInfo) -> Option<Self> {
        let options = mount.super_options.iter().map(|(name, value)| match value {
            Some(value) => format!("{name}={value}"),
            None => name.clone(),
        });
        match mount.fs_type.as_str() {
            "cgroup2" => Some(Self::Unified),
            "cgroup" => Some(Self::Legacy { options: options.collect() }),
            _ => None,
        }
    }
}

impl Subtree {
    /// Finds the cgroup that the user means by `name`. `mounts` is the text of `/proc/self/mountinfo`.
    pub(super) fn new(name: &Path, mounts: &str) -> Self {
        let inside = mounts.lines().filter_map(|line| {
            let mount = MountInfo::from_line(line).ok()?;
            let point = unescape_mount(mount.mount_point.to_str()?);
            let path = unescape_mount(&mount.root).join(name.strip_prefix(&point).ok()?);
            Some((point.as_os_str().len(), Self { hierarchy: Hierarchy::of(&mount)?, path }))
        });
        match inside.max_by_key(|(length, _)| *length) {
            Some((_, subtree)) => subtree,
            None => Self { hierarchy: Hierarchy::Any, path: Path::new("/").join(name) },
        }
    }

    /// Whether the subtree holds the cgroup at `path`, in the hierarchy that has these controllers.
    pub(super) fn holds(&self, (controllers, path): (&str, &str)) -> bool {
        let is_same_hierarchy = match &self.hierarchy {
            Hierarchy::Any => true,
            Hierarchy::Unified => controllers.is_empty(),
            Hierarchy::Legacy { options } => {
                options.iter().any(|option| controllers.split(',').next() == Some(option))
            }
        };
        is_same_hierarchy && Path::new(path).starts_with(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_and_its_root_may_hold_escaped_characters() {
        let mounts = r"1 0 0:1 /my\134040pod /host\040cgroups rw - cgroup2 cgroup2 rw";
        let subtree = Subtree::new(Path::new("/host cgroups/a"), mounts);
        assert!(subtree.holds(("", r"/my\040pod/a/b")));
        assert!(!subtree.holds(("", "/host cgroups/a")));
    }

    #[test]
    fn a_hierarchy_without_controllers_is_known_by_its_name() {
        let mounts = "1 0 0:1 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd";
        let subtree = Subtree::new(Path::new("/sys/fs/cgroup/systemd/a"), mounts);
        assert!(subtree.holds(("name=systemd", "/a")) && !subtree.holds(("name=other", "/a")));
    }

    #[test]
    fn a_directory_means_one_hierarchy_and_a_bare_path_any() {
        let hybrid = "1 0 0:1 / /sys/fs/cgroup rw - tmpfs tmpfs rw\n\
                      2 1 0:2 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                      3 1 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw";
        let unified = "1 0 0:1 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate";
        let places = [("cpu,cpuacct", "/a/b"), ("", "/a"), ("memory", "/a"), ("", "/ab")];
        for (name, mounts, expected) in [
            ("/sys/fs/cgroup/cpu,cpuacct/a", hybrid, [true, false, false, false]),
            ("/sys/fs/cgroup/unified/a/", hybrid, [false, true, false, false]),
            ("/sys/fs/cgroup/a", unified, [false, true, false, false]),
            ("a", hybrid, [true, true, true, false]),
        ] {
            let subtree = Subtree::new(Path::new(name), mounts);
            assert_eq!(places.map(|place| subtree.holds(place)), expected, "{name}");
        }
    }
}
