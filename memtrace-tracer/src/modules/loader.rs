//! Opens the files that one process maps, and gets their modules from the cache.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Weak};

use anyhow::{Context, Result};
use memtrace_binary::{DebugSearch, Inspection, Stamp, memory_file};
use memtrace_profile::time;

use super::cache::{Holdings, ModuleCache};
use super::module::Module;
use crate::model::{Mapping, Pid};
use crate::target::{Process, Root, open_regular};

const VDSO: &str = "[vdso]";
/// The kernel gives every 64-bit process the same vDSO, so a copy of ours does for all.
static OWN_VDSO: LazyLock<Option<File>> = LazyLock::new(|| copy_own_vdso().ok());

pub(crate) struct Loader {
    cache: Arc<ModuleCache>,
    root: Arc<Root>,
    search: DebugSearch,
    /// The files of this tick and the allocators, with their times of change. A file that is mapped again
    /// and again is then read only once.
    recent: HashMap<(PathBuf, Stamp, i64), Weak<Module>>,
}

impl Loader {
    pub(crate) fn new(cache: Arc<ModuleCache>, root: Root, debug_dirs: Arc<[PathBuf]>) -> Self {
        let root = Arc::new(root);
        let shared = Arc::clone(&root);
        let search = DebugSearch {
            directories: debug_dirs,
            open_in_target: Arc::new(move |path| shared.open(path)),
            open_own: open_regular,
        };
        Self { cache, root, search, recent: HashMap::new() }
    }

    pub(crate) fn root(&self) -> &Root {
        &self.root
    }

    /// Returns the file behind a mapping and its module, or `None` if there is no ELF file.
    pub(crate) fn load(
        &mut self,
        mapping: &Mapping,
        process: &Process,
        holdings: Holdings,
    ) -> Result<Option<(File, Arc<Module>)>> {
        let file = match mapping.inode {
            0 if mapping.path == Path::new(VDSO) => {
                OWN_VDSO.as_ref().context("there is no vDSO")?.try_clone()?
            }
            0 => return Ok(None),
            _ => process.open_mapped(mapping, &self.root)?,
        };
        let changed = file.metadata()?.ctime();
        let key = (mapping.path.clone(), Stamp::of(&file)?, changed);
        if let Some(module) = self.recent.get(&key).and_then(Weak::upgrade)
            && module.binary().is_intact()
        {
            return Ok(Some((file, module)));
        }
        let Some(inspection) = Inspection::begin(file.try_clone()?, &mapping.path, &self.search)?
        else {
            return Ok(None);
        };
        let module = self.cache.get(&inspection, holdings)?;
        // A file that has only just changed could change again and keep the same times.
        if changed + 1 < (time::now() / 1000) as i64 {
            self.recent.insert(key, Arc::downgrade(&module));
        }
        Ok(Some((file, module)))
    }

    /// Forgets the files of this tick. Allocators are kept, since each new look at a process opens them again.
    pub(crate) fn forget_recent(&mut self) {
        let is_allocator = |it: Arc<Module>| !it.binary().plan().allocators().is_empty();
        self.recent.retain(|_, module| module.upgrade().is_some_and(is_allocator));
        self.recent.shrink_to_fit();
    }
}

fn copy_own_vdso() -> Result<File> {
    let process = Process::open(Pid::own())?;
    let mappings = process.mappings()?;
    let vdso =
        mappings.iter().find(|mapping| mapping.path == Path::new(VDSO)).context("no vDSO")?;
    let mut bytes = vec![0; (vdso.range.end - vdso.range.start) as usize];
    File::open(process.path("mem"))?.read_exact_at(&mut bytes, vdso.range.start.0)?;
    let mut file = memory_file()?;
    file.write_all(&bytes)?;
    Ok(file)
}
