//! One cgroup of the memory controller, by its directory: its charge, its members and its OOM kills.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::cgroup::NO_LIMIT;
use super::cgroup_gauge::CgroupGauge;
use super::cgroup_mounts::{self, MOUNTS};
use super::charge::{Charge, figure};
use crate::model::Pid;

/// A cgroup's descendants past this many are not looked into.
const MAX_DESCENDANTS: usize = 4096;
/// The names of two files, in version 1 and in version 2.
const TOTAL: [&str; 2] = ["memory.usage_in_bytes", "memory.current"];
const EVENTS: [&str; 2] = ["memory.oom_control", "memory.events"];

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct MemoryCgroup {
    directory: PathBuf,
    /// The top of the hierarchy, as far as it can be seen.
    top: PathBuf,
    is_unified: bool,
}

fn number(path: &Path) -> io::Result<u64> {
    fs::read_to_string(path)?.trim().parse().map_err(io::Error::other)
}

impl MemoryCgroup {
    /// The innermost of these cgroups that has a charge of its own. The root of a hierarchy has none.
    pub(super) fn innermost(directories: &[PathBuf], is_unified: bool) -> Option<Self> {
        let top = directories.last()?;
        let cgroup = |it: &PathBuf| Self { directory: it.clone(), top: top.clone(), is_unified };
        let is_root = |it: &Self| !is_unified && it.directory.join("release_agent").exists();
        directories.iter().map(cgroup).find(|it| it.total().is_ok() && !is_root(it))
    }

    /// The cgroup that a user has named, by its directory or by its path as `/proc` shows that.
    pub(crate) fn named(name: &Path) -> Option<Self> {
        let real = name.canonicalize().unwrap_or_else(|_| name.to_owned());
        // On a host with several hierarchies, the same path in the memory controller's is meant.
        let below_mounts = real.strip_prefix(MOUNTS).into_iter();
        let paths = below_mounts.flat_map(|path| [path.to_owned(), path.iter().skip(1).collect()]);
        let found = paths.chain([name.to_owned()]).find_map(|path| {
            [("memory", false), ("", true)].into_iter().find_map(|(mount, is_unified)| {
                let directories = cgroup_mounts::directories(mount, path.to_str()?, true)?;
                Self::innermost(&directories, is_unified)
                    .filter(|it| it.directory == directories[0])
            })
        });
        found.or_else(|| {
            // The hierarchy may be mounted anywhere.
            let is_cgroup = |directory: &&Path| directory.join("cgroup.procs").exists();
            let directories: Vec<_> =
                real.ancestors().take_while(is_cgroup).map(Path::to_owned).collect();
            let is_unified = real.join("cgroup.controllers").exists();
            Self::innermost(&directories, is_unified).filter(|it| it.directory == real)
        })
    }

    /// Its path from the top of the hierarchy.
    pub(crate) fn path(&self) -> String {
        let path = self.directory.trim_prefix(&self.top);
        Path::new("/").join(path).to_string_lossy().into_owned()
    }

    pub(crate) fn name(&self) -> String {
        self.directory.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        other.directory.starts_with(&self.directory)
    }

    /// This cgroup, and each above it.
    fn lineage(&self) -> impl Iterator<Item = Self> {
        let directories = self.directory.ancestors().take_while(|it| it.starts_with(&self.top));
        directories.map(|directory| Self { directory: directory.to_owned(), ..self.clone() })
    }

    /// The cgroup of the whole container or systemd unit that this one is a part of, or else this one.
    pub(crate) fn unit(&self, container: Option<&str>) -> Self {
        let is_unit = |it: &Self| match container {
            Some(id) => it.name().contains(id),
            None => {
                it.own_limit().is_some()
                    || [".service", ".scope"].iter().any(|end| it.name().ends_with(end))
            }
        };
        self.lineage().find(is_unit).unwrap_or_else(|| self.clone())
    }

    fn file(&self, [legacy, unified]: [&str; 2]) -> PathBuf {
        self.directory.join(if self.is_unified { unified } else { legacy })
    }

    /// The whole charge, which costs much less to read than its parts do.
    pub(crate) fn total(&self) -> io::Result<u64> {
        number(&self.file(TOTAL))
    }

    pub(crate) fn gauge(&self) -> io::Result<CgroupGauge> {
        Ok(CgroupGauge::new(File::open(self.file(TOTAL))?, File::open(self.file(EVENTS))?))
    }

    pub(crate) fn own_limit(&self) -> Option<u64> {
        number(&self.file(["memory.limit_in_bytes", "memory.max"])).ok().filter(|&it| it < NO_LIMIT)
    }

    pub(crate) fn charge(&self) -> io::Result<Charge> {
        let own = self.charge_without_limit()?;
        // Of equal limits the outermost is met first, since it has the most under it.
        let limits = self.lineage().filter_map(|it| Some((it.own_limit()?, it)));
        let Some((limit, owner)) = limits.min() else { return Ok(own) };
        let held = |charge: &Charge| charge.usage().unreclaimable_bytes;
        let all = (owner != *self).then(|| owner.charge_without_limit().ok()).flatten();
        let neighbours = all.map_or(0, |all| held(&all).saturating_sub(held(&own)));
        Ok(Charge { limit: Some(limit), neighbours, ..own })
    }

    /// A number that changes when the cgroup is removed, or made anew under the same name.
    pub(crate) fn incarnation(&self) -> Option<u64> {
        Some(self.directory.metadata().ok()?.ino())
    }

    fn charge_without_limit(&self) -> io::Result<Charge> {
        let (stat, total) =
            (fs::read_to_string(self.directory.join("memory.stat"))?, self.total()?);
        let other =
            number(&self.file(["memory.kmem.usage_in_bytes", "memory.swap.current"])).unwrap_or(0);
        let parse = if self.is_unified { Charge::unified } else { Charge::legacy };
        Ok(parse(total, &stat, other))
    }

    /// The shared memory that ended containers have left in this one's pod. A file in an emptyDir outlives
    /// the container that wrote it, and goes on counting against the pod's limit.
    pub(crate) fn left_in_pod(&self) -> u64 {
        let is_pod = |it: &Self| it.name().starts_with("pod") || it.name().contains("-pod");
        let Some(pod) = self.lineage().nth(1).filter(is_pod) else { return 0 };
        let shared = |directory: &Path| {
            let stat = fs::read_to_string(directory.join("memory.stat")).unwrap_or_default();
            figure(&stat, if self.is_unified { "shmem" } else { "total_shmem" })
        };
        match shared(&pod.directory) {
            0 => 0,
            all => {
                let containers =
                    pod.subtree().into_iter().filter(|it| it.parent() == Some(&pod.directory));
                all.saturating_sub(containers.map(|it| shared(&it)).sum())
            }
        }
    }

    /// How many processes the OOM killer has ended in it.
    pub(crate) fn oom_kills(&self) -> Option<u64> {
        let events = fs::read_to_string(self.file(EVENTS));
        Some(figure(&events.ok()?, "oom_kill"))
    }

    /// The same for the cgroup above, which under version 2 remembers those of one that has been removed.
    pub(crate) fn oom_kills_above(&self) -> Option<u64> {
        self.lineage().nth(1).filter(|_| self.is_unified)?.oom_kills()
    }

    /// The directories of this cgroup and of those below it.
    fn subtree(&self) -> Vec<PathBuf> {
        let (mut found, mut next) = (vec![self.directory.clone()], 0);
        while let Some(directory) = found.get(next).filter(|_| next < MAX_DESCENDANTS) {
            // A directory has two links, and one more for each that it holds.
            if directory.metadata().is_ok_and(|it| it.nlink() > 2) {
                let entries = fs::read_dir(directory).into_iter().flatten().flatten();
                found.extend(
                    entries
                        .filter(|it| it.file_type().is_ok_and(|it| it.is_dir()))
                        .map(|it| it.path()),
                );
            }
            next += 1;
        }
        found
    }

    /// The processes in it and below it that our PID namespace can see.
    pub(crate) fn members(&self) -> Vec<Pid> {
        let lists =
            self.subtree().into_iter().flat_map(|it| fs::read_to_string(it.join("cgroup.procs")));
        let mut members: Vec<Pid> =
            lists.collect::<String>().lines().flat_map(str::parse).collect();
        members.sort_unstable();
        members.dedup();
        members
    }

    /// The numbers by which `/proc/kpagecgroup` names it and those below it.
    pub(crate) fn inodes(&self) -> Vec<u64> {
        self.subtree()
            .iter()
            .filter_map(|directory| Some(directory.metadata().ok()?.ino()))
            .collect()
    }
}
