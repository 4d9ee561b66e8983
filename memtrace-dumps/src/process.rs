//! Sorts dumps by the process that wrote them, and gives those of one process common tables.

use std::path::{Path, PathBuf};

use foldhash::HashMap;
use memtrace_profile::record::Account;
use memtrace_profile::time::UnixMs;

use crate::Numbered;
use crate::dump::{Dump, Format, Module, Part, Site};
use crate::figures::Figures;
use crate::file_name::FileName;
use crate::moment::Moment;

/// All that a dump tells of the process that wrote it.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub(crate) format: Format,
    account: Account,
    pub(crate) pid: Option<u32>,
    pub(crate) name: Option<String>,
    pub(crate) executable: Option<String>,
    build_id: Option<String>,
    prefix: Option<String>,
    stack_end: Option<u64>,
}

impl Identity {
    fn of(dump: &Dump, part: &Part, file: &FileName) -> Self {
        let program = dump.modules.first().filter(|module| !module.path.is_empty());
        Self {
            format: dump.format,
            account: dump.metrics[0].account(),
            pid: part.pid.or(file.pid),
            name: part.name.clone(),
            executable: program.map(|module| module.path.clone()),
            build_id: program.and_then(|module| module.build_id.clone()),
            prefix: file.prefix.clone(),
            stack_end: dump.stack_end,
        }
    }

    /// All that is known of a process that has both identities, or `None` if they contradict each other.
    fn joined(&self, other: &Self) -> Option<Self> {
        fn join<T: Clone + PartialEq>(one: &Option<T>, other: &Option<T>) -> Option<Option<T>> {
            let do_differ = one.is_some() && other.is_some() && one != other;
            (!do_differ).then(|| one.as_ref().or(other.as_ref()).cloned())
        }
        Some(Self {
            format: Some(self.format).filter(|&format| format == other.format)?,
            account: Some(self.account).filter(|&account| account == other.account)?,
            pid: join(&self.pid, &other.pid)?,
            stack_end: join(&self.stack_end, &other.stack_end)?,
            name: join(&self.name, &other.name)?,
            executable: join(&self.executable, &other.executable)?,
            build_id: join(&self.build_id, &other.build_id)?,
            prefix: join(&self.prefix, &other.prefix)?,
        })
    }

    /// Whether the stacks begin inside an allocator, whose frames say nothing of who asked for memory.
    pub(crate) fn has_allocator_frames(&self) -> bool {
        self.account == Account::Heap || self.format == Format::HeapGrowth
    }
}

/// The dumps of one process, in no order, and still without names.
pub(crate) struct Process {
    pub(crate) identity: Identity,
    /// Where its first dump lies. Binaries are often copied together with their dumps.
    pub(crate) directory: PathBuf,
    pub(crate) modules: Numbered<Module>,
    pub(crate) sites: Numbered<Site>,
    /// Each stack is indices into the sites, innermost first.
    pub(crate) stacks: Numbered<Vec<u32>>,
    pub(crate) moments: Vec<Moment>,
}

#[derive(Default)]
pub(crate) struct Processes(Vec<Process>);

impl Processes {
    /// Adds a dump to the first process that may have written it, or to a new one.
    pub(crate) fn add(&mut self, path: &Path, written_ms: UnixMs, dump: &Dump) {
        let file = FileName::of(path);
        // Two parts of one file are two processes, however little is known of them.
        let mut taken = Vec::new();
        for part in &dump.parts {
            let identity = Identity::of(dump, part, &file);
            let known = self.0.iter().enumerate().find_map(|(index, process)| {
                let joined = process.identity.joined(&identity)?;
                (!taken.contains(&index)).then_some((index, joined))
            });
            let (index, identity) = known.unwrap_or((self.0.len(), identity));
            match self.0.get_mut(index) {
                Some(process) => process.identity = identity,
                None => self.0.push(Process::new(identity, path)),
            }
            taken.push(index);
            let rows = self.0[index].number_stacks(dump, part);
            self.0[index].moments.push(Moment::new(file.clone(), written_ms, dump, rows));
        }
    }

    pub(crate) fn into_vec(self) -> Vec<Process> {
        self.0
    }
}

impl Process {
    fn new(identity: Identity, path: &Path) -> Self {
        Self {
            identity,
            directory: path.parent().unwrap_or(path).to_owned(),
            modules: Numbered::default(),
            sites: Numbered::default(),
            stacks: Numbered::default(),
            moments: Vec::new(),
        }
    }

    /// Adds a part's stacks to the tables, and returns the figures of each by its number there.
    fn number_stacks(&mut self, dump: &Dump, part: &Part) -> Vec<(u32, Figures)> {
        let (mut numbers, mut rows) = (HashMap::default(), HashMap::<u32, Figures>::default());
        for sample in part.samples.iter().filter(|sample| sample.figures != Figures::default()) {
            let stack = sample.sites.iter().map(|&index| {
                *numbers.entry(index).or_insert_with(|| {
                    let site = &dump.sites[index as usize];
                    let module = site.module.map(|index| dump.modules[index].clone());
                    let module = module.map(|module| self.modules.insert_full(module).0);
                    self.sites.insert_full(Site { module, ..site.clone() }).0 as u32
                })
            });
            let stack = stack.collect();
            *rows.entry(self.stacks.insert_full(stack).0 as u32).or_default() += sample.figures;
        }
        rows.into_iter().collect()
    }
}
