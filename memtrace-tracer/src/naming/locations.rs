//! Numbers and names the places in the code that one trace's stacks pass through.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use memtrace_binary::Binary;
use memtrace_common::address::ElfAddress;
use memtrace_common::frame::{Frame, ModuleId};
use memtrace_profile::record::{CodeKind, Function, Location, LocationId};

use super::downloads::Prospect;
use super::readers::{Eviction, Lines};
use super::symbols::{Found, Symbols};
use crate::model::Notice;

/// These functions only pass a request on to `malloc`.
const SHIMS: [&str; 5] = ["operator new", "__rust_", "__rustc::__r", "__rdl_", "__rg_"];
/// tcmalloc replaces these for the whole program, so to be in one says nothing of who asked.
const SYSTEM_CALLS: [&str; 5] = ["mmap", "mmap64", "mremap", "sbrk", "__sbrk"];
/// Go's runtime maps all its own memory through this function, and a Go program none of its own.
const GO_MMAP: &str = "runtime.mmap";
/// A binary is held open while its debug file is fetched. Any past this many keep their first names.
const MAX_AWAITED: usize = 256;

/// What the code at a location has to do with allocating.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Program,
    Shim,
    SystemCall,
    Allocator,
}

/// A place in a file goes by the file's contents, since a module's ID lasts only while it is loaded.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    InFile { fingerprint: u64, address: ElfAddress },
    Elsewhere(Frame),
}

/// A binary for which debuginfod has yet to give a file.
struct Awaited {
    binary: Arc<Binary>,
    build_id: String,
    prospect: Prospect,
}

#[derive(Default)]
pub(super) struct Locations {
    known: HashMap<Place, (LocationId, Part)>,
    /// The locations that are new or have a better name, and have not been passed on yet.
    new: Vec<(LocationId, Location)>,
    /// The key is the binary's fingerprint.
    awaited: HashMap<u64, Awaited>,
    /// The locations whose DWARF did not fit beside that of other files. A stack may pass through
    /// those files by turns, so these wait until they can be looked up file by file.
    postponed: Vec<(LocationId, Arc<Binary>, ElfAddress)>,
    /// The fingerprints of the binaries in which there are locations.
    binaries: HashSet<u64>,
    /// The fingerprints of those about whose DWARF there has been a notice.
    without_lines: HashSet<u64>,
    /// The notices that have not been passed on yet.
    notices: Vec<Notice>,
}

impl Locations {
    /// Takes the name that a runtime or a perf map has for a frame.
    pub(super) fn set_name(&mut self, frame: Frame, location: Location) {
        let next = (LocationId(self.known.len() as u32), Part::Program);
        self.new.push((self.known.entry(Place::Elsewhere(frame)).or_insert(next).0, location));
    }

    /// Numbers a frame that lies in `binary`, or in no file.
    pub(super) fn number(
        &mut self,
        frame: Frame,
        binary: Option<&Arc<Binary>>,
        symbols: &mut Symbols,
    ) -> (LocationId, Part) {
        let address = ElfAddress(frame.address());
        let in_file =
            |binary: &Arc<Binary>| Place::InFile { fingerprint: binary.fingerprint(), address };
        let place = binary.map_or(Place::Elsewhere(frame), in_file);
        if let Some(&known) = self.known.get(&place) {
            return known;
        }
        let id = LocationId(self.known.len() as u32);
        let location = match binary {
            Some(binary) => self.look_up(id, binary, address, symbols, Eviction::Forbidden),
            None => in_no_file(frame, symbols),
        };
        let name = location.functions.first().map(|function| function.name.as_str());
        let part = match binary {
            _ if name.is_some_and(|name| SYSTEM_CALLS.contains(&name)) => Part::SystemCall,
            Some(binary) if binary.plan().owns(address, name) => Part::Allocator,
            Some(binary) if binary.go().is_some() && name == Some(GO_MMAP) => Part::Allocator,
            _ if name.is_some_and(is_shim) => Part::Shim,
            _ => Part::Program,
        };
        self.known.insert(place, (id, part));
        self.new.push((id, location));
        (id, part)
    }

    /// Whether a debug file may come so soon that it is worth waiting for when the trace has ended.
    pub(super) fn awaits_debug_files(&self) -> bool {
        self.awaited.values().any(|awaited| awaited.prospect != Prospect::Later)
    }

    /// Has [`Self::take_new`] name anew the locations in the binaries whose debug files have arrived.
    pub(super) fn rename(&mut self, symbols: &mut Symbols) {
        let has_arrived = |_: &u64, awaited: &mut Awaited| {
            awaited.prospect = symbols.prospect(&awaited.build_id);
            awaited.prospect == Prospect::Arrived
        };
        let arrived: HashMap<_, _> = self.awaited.extract_if(has_arrived).collect();
        if arrived.is_empty() {
            return;
        }
        for (place, &(id, _)) in &self.known {
            if let Place::InFile { fingerprint, address } = place
                && let Some(Awaited { binary, .. }) = arrived.get(fingerprint)
            {
                self.postponed.push((id, Arc::clone(binary), *address));
            }
        }
    }

    pub(super) fn has_any_in(&self, fingerprint: u64) -> bool {
        self.binaries.contains(&fingerprint)
    }

    /// Hands over the locations that are new or have a better name. One that is listed twice has
    /// its better name last.
    pub(super) fn take_new(&mut self, symbols: &mut Symbols) -> Vec<(LocationId, Location)> {
        let mut postponed = std::mem::take(&mut self.postponed);
        postponed
            .sort_by_key(|(_, binary, _)| (!symbols.has_dwarf_of(binary), binary.fingerprint()));
        for (id, binary, address) in postponed {
            let location = self.look_up(id, &binary, address, symbols, Eviction::Allowed);
            self.new.push((id, location));
        }
        std::mem::take(&mut self.new)
    }

    pub(super) fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    fn look_up(
        &mut self,
        id: LocationId,
        binary: &Arc<Binary>,
        address: ElfAddress,
        symbols: &mut Symbols,
        eviction: Eviction,
    ) -> Location {
        let Found { functions, lines, awaited } = symbols.look_up(binary, address, eviction);
        let (fingerprint, file) = (binary.fingerprint(), binary.name().to_owned());
        self.binaries.insert(fingerprint);
        let notice = match lines {
            Lines::Read => None,
            Lines::Postponed => {
                self.postponed.push((id, Arc::clone(binary), address));
                None
            }
            Lines::GivenUp { needed, allowance } => {
                Some(Notice::DwarfTooLarge { file, needed, allowance })
            }
            // A notice cannot be taken back when the file arrives.
            Lines::Missing(_) if awaited.is_some() => None,
            Lines::Missing(part) => {
                Some(Notice::DwarfMissing { file, part: part.display().to_string() })
            }
        };
        self.notices.extend(notice.filter(|_| self.without_lines.insert(fingerprint)));
        if let Some(build_id) = awaited.filter(|_| self.awaited.len() < MAX_AWAITED) {
            // If an earlier file of this binary is still listed, its arrival must yet be acted on.
            let binary = Arc::clone(binary);
            let awaited = Awaited { binary, build_id, prospect: Prospect::Soon };
            self.awaited.entry(fingerprint).or_insert(awaited);
        }
        Location {
            kind: CodeKind::Native,
            library: binary.name().to_owned(),
            build_id: binary.build_id().map(str::to_owned),
            offset: address.0,
            functions,
        }
    }
}

fn in_no_file(frame: Frame, symbols: &mut Symbols) -> Location {
    match frame.module() {
        ModuleId::KERNEL => {
            // The kernel's addresses are a secret, and a recording may go anywhere.
            let (functions, offset) = symbols
                .kernel_function(frame.0)
                .map(|(function, offset)| (vec![function], offset))
                .unwrap_or_default();
            let library = "[kernel]".to_owned();
            Location { kind: CodeKind::Kernel, library, build_id: None, offset, functions }
        }
        ModuleId::GATE => {
            let name = "[memtrace gate]".to_owned();
            let functions = vec![Function { name: name.clone(), ..Function::default() }];
            Location { library: name, offset: frame.address(), functions, ..Location::default() }
        }
        _ => Location::anonymous(frame.address()),
    }
}

fn is_shim(name: &str) -> bool {
    SHIMS.iter().any(|prefix| name.starts_with(prefix))
        && (name.contains("new") || name.contains("alloc"))
}
