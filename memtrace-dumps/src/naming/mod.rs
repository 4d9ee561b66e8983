//! Turns a process's stacks of addresses into stacks of named frames.

mod allocator;
mod binaries;
mod evidence;
mod unnamed;

use std::path::PathBuf;

use memtrace_profile::profile::Frame;
use memtrace_profile::query::NamedStack;
use memtrace_profile::record::{CodeKind, Cut, Location};

use self::binaries::Binaries;
use self::evidence::Evidence;
use self::unnamed::Unnamed;
use crate::Numbered;
use crate::dump::{Format, Module, Site};
use crate::process::Process;

/// A stack loses its outer frames past this many, since inlining lets a small file stand for any number.
const MAX_FRAMES: usize = 1024;

/// The stacks of one process, with their names.
pub(crate) struct Named {
    pub(crate) frames: Numbered<Frame>,
    pub(crate) stacks: Numbered<NamedStack>,
    /// For each of the process's stacks, its index among these. Several may have become one.
    pub(crate) stack_indices: Vec<u32>,
    /// Why frames have no names, or may have wrong ones.
    pub(crate) notices: Vec<String>,
}

/// A site with its frames, outermost first.
struct NamedSite {
    frames: Vec<u32>,
    is_allocators: bool,
}

pub(crate) struct Namer {
    binaries: Binaries,
}

impl Namer {
    pub(crate) fn new(debug_dirs: &[PathBuf]) -> Self {
        Self { binaries: Binaries::new(debug_dirs) }
    }

    /// A namer that opens no file.
    #[cfg(any(test, feature = "fuzz"))]
    pub(crate) fn without_binaries() -> Self {
        Self { binaries: Binaries::none() }
    }

    pub(crate) fn name(&mut self, process: &Process) -> Named {
        let mut unnamed = Unnamed::default();
        let found: Vec<_> = (process.modules.iter().zip(evidence(process)))
            .map(|(module, evidence)| {
                let outcome = self.binaries.find(module, &evidence?, &process.directory);
                unnamed.note(module, &outcome);
                outcome.ok().map(|found| found.index)
            })
            .collect();

        let mut frames = Numbered::default();
        let name_site = |site: &Site| {
            let mut location = as_stated(site, site.module.map(|index| &process.modules[index]));
            let binary = site.module.and_then(|index| found[index]);
            let binary = binary.filter(|_| site.functions.is_empty());
            let is_owned = binary.is_some_and(|index| self.binaries.name(index, &mut location));
            let is_allocators = is_owned || allocator::is_known(&location);
            let at_site = Frame::all_at(location).into_iter();
            let frames = at_site.map(|frame| frames.insert_full(frame).0 as u32).collect();
            NamedSite { frames, is_allocators }
        };
        let sites: Vec<_> = process.sites.iter().map(name_site).collect();

        let mut stacks = Numbered::default();
        let drops_allocator = process.identity.has_allocator_frames();
        let stack_indices = (process.stacks.iter())
            .map(|stack| stacks.insert_full(named_stack(stack, &sites, drops_allocator)).0 as u32)
            .collect();
        Named { frames, stacks, stack_indices, notices: unnamed.notices() }
    }
}

/// For each module that has sites without names, what can tell its file from another build.
fn evidence(process: &Process) -> Vec<Option<Evidence>> {
    let is_pprof = process.identity.format == Format::Pprof;
    let mut is_call = vec![false; process.sites.len()];
    for stack in &process.stacks {
        // A fiber's outermost return address is made up, and pprof's innermost address need not be a call.
        let callers = stack.get(usize::from(is_pprof)..stack.len().saturating_sub(1));
        callers.into_iter().flatten().for_each(|&site| is_call[site as usize] = true);
    }
    let taken_ms = process.moments.iter().map(|moment| moment.taken_ms()).min().unwrap_or(0);
    let mut evidence: Vec<_> = process.modules.iter().map(|_| None).collect();
    for (site, is_call) in process.sites.iter().zip(is_call) {
        // A name in brackets, such as `[vdso]`, is no file's.
        let is_file = |&index: &usize| !process.modules[index].path.starts_with('[');
        if let Some(index) = site.module.filter(is_file).filter(|_| site.functions.is_empty()) {
            let evidence = evidence[index].get_or_insert_with(|| Evidence::new(taken_ms, is_pprof));
            evidence.add(site.offset, is_call);
        }
    }
    evidence
}

/// A site's location, as far as the dump itself knows it.
fn as_stated(site: &Site, module: Option<&Module>) -> Location {
    let mut location = Location::anonymous(site.offset);
    if let Some(module) = module.filter(|module| !module.path.is_empty()) {
        location.library = module.file_name().to_owned();
        location.build_id.clone_from(&module.build_id);
    }
    location.functions.clone_from(&site.functions);
    let file = site.functions.first().and_then(|function| function.file.as_ref());
    if file.is_some_and(|file| file.ends_with(".py")) {
        location.kind = CodeKind::Python;
    }
    location
}

fn named_stack(stack: &[u32], sites: &[NamedSite], drops_allocator: bool) -> NamedStack {
    // Inner frames of an allocator often have no names, so all inside its outermost known frame go.
    let entry = stack.iter().rposition(|&site| sites[site as usize].is_allocators);
    let first = entry.filter(|_| drops_allocator).map_or(0, |it| (it + 1).min(stack.len() - 1));
    let outward = stack[first..].iter().flat_map(|&site| sites[site as usize].frames.iter().rev());
    let mut frames: Vec<u32> = outward.copied().take(MAX_FRAMES + 1).collect();
    let cut = match frames.len() {
        0 => Some(Cut::NoUnwindTable),
        1..=MAX_FRAMES => None,
        _ => Some(Cut::TooDeep),
    };
    frames.truncate(MAX_FRAMES);
    frames.reverse();
    (frames, cut)
}
