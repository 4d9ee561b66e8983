//! Inspects each distinct file once, and keeps its unwind table in the kernel while it is in use.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memtrace_common::unwind::{Cfa, ModuleId, Rule};
use memtrace_gate::layout::STUBS;

use super::elf::memory_file;
use super::{Image, Module, Stamp, debug_file};
use crate::kernel::{Pages, Table};
use crate::process::{Pid, Process, Root};

/// A script or a build starts the same programs again and again.
const KEEP_UNUSED: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    contents: Contents,
    name: String,
    has_debug_file: bool,
}

/// Never an inode alone: `cp` over a file keeps it, and probes would land in the wrong code.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Contents {
    BuildId { id: String, size: usize },
    Unidentified(Stamp),
}

struct Entry {
    module: Arc<Module>,
    last_used: Instant,
    _table: Table,
}

pub(crate) struct Modules {
    pages: Rc<Pages>,
    debug_dirs: Vec<PathBuf>,
    entries: HashMap<Key, Entry>,
    /// Modules whose file was overwritten, and which some trace still names.
    retired: Vec<Entry>,
    vdso: Option<File>,
    _gate_table: Table,
}

impl Modules {
    pub(crate) fn new(pages: Rc<Pages>, debug_dirs: Vec<PathBuf>) -> Result<Self> {
        // The gate's slow paths keep a frame pointer, and its stubs mostly have no frame.
        let rows = [(0, Rule::UNKNOWN), (STUBS.start, Rule::new(Cfa::SP, 8))];
        let rows = rows.into_iter().map(|(offset, rule)| (offset, rule.to_bits()));
        let _gate_table = pages.store(Some(ModuleId::GATE.0.into()), rows)?;
        Ok(Self {
            pages,
            debug_dirs,
            entries: HashMap::new(),
            retired: Vec::new(),
            vdso: own_vdso().ok(),
            _gate_table,
        })
    }

    pub(crate) fn vdso(&self) -> Result<File> {
        Ok(self.vdso.as_ref().context("there is no vDSO")?.try_clone()?)
    }

    /// The module of `file`, which is at `path` under `root`. `None` if it is no ELF file.
    pub(crate) fn get(
        &mut self,
        file: &File,
        path: &Path,
        root: &Root,
    ) -> Result<Option<Arc<Module>>> {
        let image = Image::map(file.try_clone()?)?;
        if !image.bytes.starts_with(&object::elf::ELFMAG) {
            return Ok(None);
        }
        let elf = image.parse()?;
        elf.check_limits()?;
        let debug_file = debug_file::find(&elf, path, root, &self.debug_dirs);
        let key = Key {
            contents: match elf.build_id() {
                Some(id) => Contents::BuildId { id, size: image.bytes.len() },
                None => Contents::Unidentified(image.stamp),
            },
            name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            has_debug_file: debug_file.is_some(),
        };
        if let Some(entry) = self.entries.get(&key)
            && entry.module.symbol_files.iter().all(|file| file.path().is_some())
        {
            return Ok(Some(Arc::clone(&entry.module)));
        }
        let (id, name) = (self.unused_id()?, key.name.clone());
        // A panic over one target's file must not end the tracing of the others.
        let inspected =
            catch_unwind(AssertUnwindSafe(|| Module::inspect(id, name, &image, debug_file)));
        let module = Arc::new(inspected.ok().context("it is damaged")??);
        let rows = module.rows.iter().map(|&(address, rule)| (address, rule.to_bits()));
        let table = self
            .pages
            .store(Some(module.id.0.into()), rows)
            .context("no room for its unwind table")?;
        let entry = Entry { module: Arc::clone(&module), last_used: Instant::now(), _table: table };
        self.retired.extend(self.entries.insert(key, entry));
        Ok(Some(module))
    }

    fn unused_id(&self) -> Result<ModuleId> {
        let used: HashSet<_> =
            self.entries.values().chain(&self.retired).map(|entry| entry.module.id).collect();
        let mut ids = (ModuleId::NONE.0 + 1..ModuleId::FIRST_RESERVED.0).map(ModuleId);
        ids.find(|id| !used.contains(id)).context("too many libraries are loaded")
    }

    pub(crate) fn evict_unused(&mut self) {
        let keep = |entry: &mut Entry| {
            if Arc::strong_count(&entry.module) > 1 {
                entry.last_used = Instant::now();
            }
            entry.last_used.elapsed() < KEEP_UNUSED
        };
        self.entries.retain(|_, entry| keep(entry));
        self.retired.retain_mut(keep);
    }
}

/// The kernel gives every 64-bit process the same vDSO, so ours will do for all.
fn own_vdso() -> Result<File> {
    let process = Process::open(Pid::own())?;
    let mappings = process.mappings()?;
    let vdso =
        mappings.iter().find(|mapping| mapping.path.as_os_str() == "[vdso]").context("no vDSO")?;
    let mut bytes = vec![0; (vdso.range.end - vdso.range.start) as usize];
    File::open(process.path("mem"))?.read_exact_at(&mut bytes, vdso.range.start)?;
    let mut file = memory_file()?;
    file.write_all(&bytes)?;
    Ok(file)
}
