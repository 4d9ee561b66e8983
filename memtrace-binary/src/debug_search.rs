//! The places in which the debug files of a binary may lie.

use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::file::MappedFile;

const SYSTEM_DIR: &str = "/usr/lib/debug";
/// A linked file is looked for under its whole path, and under this many of that path's endings.
const MAX_ENDINGS: usize = 8;

type Open = dyn Fn(&Path) -> io::Result<File> + Send + Sync;

/// Where debug files may lie, and how they are opened. The caller opens them, because it knows what
/// a target's paths mean and which of them can be trusted.
#[derive(Clone)]
pub struct DebugSearch {
    /// The directories that the user has named.
    pub directories: Arc<[PathBuf]>,
    /// Opens a path as the target sees it. A binary keeps this, to open `.dwo` files when it needs them.
    pub open_in_target: Arc<Open>,
    /// Opens a path as memtrace itself sees it.
    pub open_own: fn(&Path) -> io::Result<File>,
}

impl DebugSearch {
    /// A search that finds nothing.
    pub fn nowhere() -> Self {
        let nothing = |_: &Path| Err(io::ErrorKind::NotFound.into());
        Self { directories: Arc::default(), open_in_target: Arc::new(nothing), open_own: nothing }
    }
}

/// The search for the files of one binary.
#[derive(Clone)]
pub(crate) struct Places {
    search: DebugSearch,
    /// Where the target has the binary, relative to its root.
    path: PathBuf,
}

impl Places {
    pub(crate) fn new(search: &DebugSearch, path: &Path) -> Self {
        Self { search: search.clone(), path: confined(path) }
    }

    pub(crate) fn file_name(&self) -> &Path {
        Path::new(self.path.file_name().unwrap_or_default())
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// The files that have one of `names`, or are filed under `build_id`. It looks where gdb does: in
    /// the directories given, then in the target's root, then in our own.
    pub(crate) fn named(
        &self,
        names: &[PathBuf],
        build_id: Option<&str>,
    ) -> impl Iterator<Item = MappedFile> + use<'_> {
        let (directory, search) = (self.directory(), &self.search);
        let by_id = build_id.and_then(|id| id.split_at_checked(2));
        let by_id = by_id.map(|(first, rest)| format!(".build-id/{first}/{rest}.debug").into());
        let by_name = names.iter().flat_map(|name| [directory.join(name), name.clone()]);
        let relative: Vec<PathBuf> = by_id.into_iter().chain(by_name).collect();
        let under = |base: &Path| relative.iter().map(|path| base.join(path)).collect::<Vec<_>>();
        let beside = names
            .iter()
            .flat_map(|name| [directory.join(name), directory.join(".debug").join(name)]);

        let given: Vec<_> = search.directories.iter().flat_map(|given| under(given)).collect();
        let ours = under(Path::new(SYSTEM_DIR));
        let targets: Vec<_> = ours.iter().cloned().chain(beside).collect();
        (given.into_iter().map(|path| (search.open_own)(&path)))
            .chain(targets.into_iter().map(|path| (search.open_in_target)(&path)))
            .chain(ours.into_iter().map(|path| (search.open_own)(&path)))
            .filter_map(|file| MappedFile::new(file.ok()?).ok())
    }

    /// The files that a path in the binary's DWARF may mean. The path is from the machine on which
    /// the binary was built, so after the target's root, the usual places are tried with its endings:
    /// `/build/src/a.dwo` is also looked for as `src/a.dwo` and as `a.dwo`.
    pub(crate) fn linked(
        &self,
        link: &Path,
        build_id: Option<&str>,
    ) -> impl Iterator<Item = MappedFile> + use<'_> {
        let path = confined(&self.directory().join(link));
        let parts: Vec<_> = path.iter().collect();
        let starts =
            (0..parts.len()).filter(|&start| start == 0 || start + MAX_ENDINGS >= parts.len());
        let endings: Vec<PathBuf> = starts.map(|start| parts[start..].iter().collect()).collect();
        let exact = (self.search.open_in_target)(&path).and_then(MappedFile::new);
        exact.into_iter().chain(self.named(&endings, build_id))
    }
}

/// The path without its root and its `..`, so that it cannot lead out of a directory that it is joined to.
fn confined(path: &Path) -> PathBuf {
    let mut confined = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => confined.push(name),
            Component::ParentDir => _ = confined.pop(),
            Component::Prefix(_) | Component::RootDir | Component::CurDir => {}
        }
    }
    confined
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_looked_for_only_inside_the_debug_directories() {
        let open_own = |path: &Path| {
            assert!(path.starts_with("/given") || path.starts_with(SYSTEM_DIR), "{path:?}");
            assert!(path.components().all(|part| part != Component::ParentDir), "{path:?}");
            File::open("/proc/self/exe")
        };
        let directories = [PathBuf::from("/given")].into();
        let search = DebugSearch { directories, open_own, ..DebugSearch::nowhere() };
        let places = Places::new(&search, Path::new("/bin/service"));
        for link in ["/etc/secret", "../../../etc/secret", "/a/../../etc/./secret"] {
            // Each of two endings is tried in two ways, in each of the two directories.
            assert_eq!(places.linked(Path::new(link), None).count(), 8, "{link}");
        }
    }
}
