//! A cgroup as a user names it, on a host with cgroups of version 1, version 2 or both.

use std::path::{Path, PathBuf};

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Subtree {
    /// The options of its hierarchy's mount, which list its controllers; empty for the unified one.
    /// `None` for the same path in any hierarchy.
    hierarchy: Option<String>,
    path: PathBuf,
}

impl Subtree {
    /// `mounts` is the text of `/proc/self/mountinfo`.
    pub(super) fn new(name: &Path, mounts: &str) -> Self {
        let inside = mounts.lines().filter_map(|line| {
            let (place, filesystem) = line.split_once(" - ")?;
            let [_, _, _, root, point, ..] = place.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let hierarchy = match filesystem.split(' ').collect::<Vec<_>>()[..] {
                ["cgroup2", ..] => "",
                ["cgroup", _, options] => options,
                _ => return None,
            };
            let path = Path::new(root).join(name.strip_prefix(point).ok()?);
            Some((point.len(), Self { hierarchy: Some(hierarchy.to_owned()), path }))
        });
        match inside.max_by_key(|(length, _)| *length) {
            Some((_, subtree)) => subtree,
            None => Self { hierarchy: None, path: Path::new("/").join(name) },
        }
    }

    /// Whether it holds the cgroup at `path`, in the hierarchy that has these controllers.
    pub(super) fn holds(&self, (controllers, path): (&str, &str)) -> bool {
        let is_same = |options: &String| {
            options.split(',').any(|option| controllers.split(',').next() == Some(option))
        };
        self.hierarchy.as_ref().is_none_or(is_same) && Path::new(path).starts_with(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
