//! Which code lies where in a process, and the kernel's copy of that.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::Result;
use memtrace_binary::Binary;
use memtrace_common::address::{Address, ElfAddress};
use memtrace_common::arch::{Rule, syscall};
use memtrace_common::event::Mapping as Call;
use memtrace_common::frame::{CodeRange, Frame, ModuleId};
use memtrace_common::walk::RuntimeWalker;

use super::code_table::CodeTable;
use super::library::Library;
use super::moved_code;
use crate::gate::{allocator_of, is_gate};
use crate::model::{Mapping, Notice, RangeMap, RawStack};
use crate::modules::{Loader, Module, gate_rules};
use crate::runtime::Runtimes;
use crate::target::{Process, Root};

#[derive(Clone)]
enum Code {
    Library(Arc<Library>),
    /// A gate comes with an address in its allocator, if that is known.
    Gate(Option<Address>),
    /// The file is no ELF file, as a JIT's shared memory is not.
    Opaque,
    Unreadable,
}

impl Code {
    /// Whether this needs no new look while its mapping seems the same.
    fn still_holds(&self) -> bool {
        match self {
            // An allocator that was mapped anew at the same place has lost its gate.
            Self::Library(library) => {
                library.allocator_file().is_none() && library.binary().is_intact()
            }
            Self::Gate(_) | Self::Opaque => true,
            // The failure may have passed. If the file itself is at fault, the cache remembers that.
            Self::Unreadable => false,
        }
    }
}

/// A piece of code comes with the mapping that it was found in.
type Piece = (Arc<Mapping>, Code);

/// What a module ID has stood for in this trace.
struct Meaning {
    fingerprint: u64,
    /// A stack may arrive just after its library has gone. The cache still has the binary then.
    binary: Option<Weak<Binary>>,
}

pub(super) struct CodeMap {
    loader: Loader,
    table: CodeTable,
    ranges: RangeMap<Piece>,
    /// `/proc` is ahead of the reports. These libraries were gone when it was read at this instant, but
    /// snapshots from before they went may still be on their way.
    departed: (RangeMap<Piece>, Instant),
    meanings: HashMap<ModuleId, Meaning>,
    /// Counts the IDs that have changed their meaning. It salts the hashes of stacks, so that a stack
    /// through a new library cannot pass for one through the old.
    redefinitions: u64,
    /// Whether `ranges` differs from what the kernel was last told.
    has_changed: bool,
    /// Whether a library's code has gone or been overlaid, so that only `/proc` can say what lies there.
    is_in_doubt: bool,
    /// Whether the process has ever overlaid a library's code. It may make the copy executable much later.
    moves_code: bool,
    /// The files that could not be read, and that nobody has been told of yet.
    notices: Vec<Notice>,
}

impl CodeMap {
    pub(super) fn new(loader: Loader, table: CodeTable) -> Self {
        Self {
            loader,
            table,
            ranges: RangeMap::default(),
            departed: (RangeMap::default(), Instant::now()),
            meanings: HashMap::new(),
            redefinitions: 0,
            has_changed: true,
            is_in_doubt: false,
            moves_code: false,
            notices: Vec::new(),
        }
    }

    pub(super) fn root(&self) -> &Root {
        self.loader.root()
    }

    /// Takes in the kernel's report of a mapping of code.
    pub(super) fn on_mapped(
        &mut self,
        serial: u64,
        mapping: Mapping,
        process: &Process,
        runtimes: &mut Runtimes,
    ) {
        self.departed.0.take(mapping.range.clone());
        // Memory that is no library, in the place of one, is most likely about to get a copy of it.
        match (self.open(&mapping, process, runtimes), self.is_library_code(&mapping.range)) {
            (Ok(Code::Opaque) | Err(_), true) => {
                (self.is_in_doubt, self.has_changed) = (true, true)
            }
            (found, _) => self.add(mapping, found, Code::Unreadable),
        }
        self.table.count_event(serial);
    }

    /// Takes in a call that has changed the address space, and has put an end to what was in `gone`.
    pub(super) fn on_call(&mut self, call: &Call, gone: Vec<Range<Address>>) {
        let [_, _, third, flags, _] = call.arguments;
        // The loader passes `MAP_DENYWRITE`, and a program that moves its code does not.
        let placement = flags & (libc::MAP_FIXED | libc::MAP_DENYWRITE) as u64;
        let is_overlay = call.number == syscall::MMAP && placement == libc::MAP_FIXED as u64;
        self.is_in_doubt |= match call.number {
            syscall::MREMAP => self.covers(Address(call.result)),
            syscall::MPROTECT => self.moves_code && third & libc::PROT_EXEC as u64 != 0,
            _ => false,
        };
        for range in gone {
            self.departed.0.take(range.clone());
            let was_code = self.is_library_code(&range);
            self.is_in_doubt |= was_code;
            if was_code && is_overlay {
                self.moves_code = true;
            } else {
                self.has_changed |= !self.ranges.take(range).is_empty();
            }
        }
    }

    fn is_library_code(&self, range: &Range<Address>) -> bool {
        matches!(self.ranges.get(range.start), Some((_, Code::Library(library)))
            if range.start < library.code().end && library.code().start < range.end)
    }

    /// Whether the reports have left it unclear what code the process has.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    /// Whether every mapping of code up to this serial number has been taken in.
    pub(super) fn has_all_up_to(&self, serial: u64) -> bool {
        self.table.has_all_up_to(serial)
    }

    /// Reads `/proc`, because the reports up to `serial` have not told the whole story. Later code stays
    /// unknown to the kernel until its own report has been taken in, since the events before that
    /// may undo what is read here. Returns all of the process's mappings, unless it has gone.
    pub(super) fn rescan(
        &mut self,
        serial: u64,
        process: &Process,
        runtimes: &mut Runtimes,
    ) -> Option<Vec<Mapping>> {
        let mappings = process.mappings().ok().filter(|mappings| !mappings.is_empty())?;
        let (old, mut doubtful) = (std::mem::take(&mut self.ranges), Vec::new());
        for (index, mapping) in mappings.iter().enumerate().filter(|(_, it)| it.is_executable) {
            let known = old.get(mapping.range.start).filter(|(known, _)| is_same(known, mapping));
            match known {
                Some(piece) if piece.1.still_holds() => {
                    _ = self.ranges.insert(mapping.range.clone(), piece.clone())
                }
                _ => doubtful.push((index, known.map(|(_, code)| code.clone()))),
            }
        }
        for (index, known) in doubtful {
            let found = match self.open(&mappings[index], process, runtimes) {
                no_library @ (Ok(Code::Opaque) | Err(_)) => {
                    self.open_original(&mappings, index, process, runtimes).map_or(no_library, Ok)
                }
                found => found,
            };
            self.add(mappings[index].clone(), found, known.unwrap_or(Code::Unreadable));
        }
        // If a report is missing, the old code may have given way to other code long ago.
        if self.has_all_up_to(serial) {
            self.note_departures(&old);
        }
        (self.has_changed, self.is_in_doubt) = (true, false);
        self.table.count_events_up_to(serial);
        Some(mappings)
    }

    fn note_departures(&mut self, old: &RangeMap<Piece>) {
        let (departed, read_at) = &mut self.departed;
        for (range, piece @ (mapping, code)) in old.iter() {
            let stays = self.ranges.get(range.start).is_some_and(|(now, _)| is_same(now, mapping));
            if matches!(code, Code::Library(_)) && !stays && departed.get(range.start).is_none() {
                departed.insert(range, piece.clone());
                *read_at = Instant::now();
            }
        }
    }

    /// The mapping is taken for `otherwise` if its file could not be read.
    fn add(&mut self, mapping: Mapping, found: Result<Code>, otherwise: Code) {
        self.ranges.take(mapping.range.clone());
        self.has_changed = true;
        let code = found.unwrap_or_else(|error| {
            let (path, cause) = (mapping.path.clone(), format!("{error:#}"));
            self.notices.push(Notice::UnreadableFile { path, cause });
            otherwise
        });
        // A JIT may map anonymous code without end, and there is nothing to remember of that.
        if mapping.inode != 0 || !matches!(code, Code::Opaque) {
            self.ranges.insert(mapping.range.clone(), (Arc::new(mapping), code));
        }
    }

    fn load(
        &mut self,
        mapping: &Mapping,
        process: &Process,
    ) -> Result<Option<(File, Arc<Module>)>> {
        let holdings = self.libraries().map(|library| library.module()).collect();
        self.loader.load(mapping, process, holdings)
    }

    fn open(
        &mut self,
        mapping: &Mapping,
        process: &Process,
        runtimes: &mut Runtimes,
    ) -> Result<Code> {
        if is_gate(mapping) {
            return Ok(Code::Gate(allocator_of(process, mapping)));
        }
        let Some((file, module)) = self.load(mapping, process)? else { return Ok(Code::Opaque) };
        match module.binary().bias(&mapping.range, mapping.offset) {
            Some(bias) => {
                Ok(self.admit(Library::new(module, file, mapping.inode, bias)?, process, runtimes))
            }
            None => Ok(Code::Opaque),
        }
    }

    /// The library whose code the mapping at `index` holds a copy of, if there is one.
    fn open_original(
        &mut self,
        mappings: &[Mapping],
        index: usize,
        process: &Process,
        runtimes: &mut Runtimes,
    ) -> Option<Code> {
        moved_code::neighbours(mappings, index).find_map(|neighbour| {
            let (file, module) = self.load(neighbour, process).ok()??;
            let bias = moved_code::bias_of(
                &mappings[index],
                neighbour,
                (&file, module.binary()),
                process,
            )?;
            Some(self.admit(
                Library::new(module, file, neighbour.inode, bias).ok()?,
                process,
                runtimes,
            ))
        })
    }

    fn admit(&mut self, library: Library, process: &Process, runtimes: &mut Runtimes) -> Code {
        let binary = library.binary();
        let meaning =
            Meaning { fingerprint: binary.fingerprint(), binary: Some(Arc::downgrade(binary)) };
        let earlier = self.meanings.insert(library.module().id(), meaning);
        self.redefinitions +=
            u64::from(earlier.is_some_and(|earlier| earlier.fingerprint != binary.fingerprint()));
        self.notices.extend(runtimes.detect(binary, library.bias(), process).err());
        Code::Library(Arc::new(library))
    }

    /// Tells the kernel what has changed, if anything has. Returns whether it did.
    pub(super) fn publish(&mut self, walkers: Vec<RuntimeWalker>) -> Result<bool> {
        if !std::mem::take(&mut self.has_changed) && self.table.walkers() == walkers {
            return Ok(false);
        }
        let ranges = self.ranges.iter().map(|(range, it)| (range, code_range(it, &self.ranges)));
        self.table.publish(ranges, walkers, self.redefinitions).map(|()| true)
    }

    pub(super) fn libraries(&self) -> impl Iterator<Item = &Arc<Library>> {
        self.ranges.iter().filter_map(|(_, (_, code))| match code {
            Code::Library(library) => Some(library),
            Code::Gate(_) | Code::Opaque | Code::Unreadable => None,
        })
    }

    /// The libraries that hold an allocator. A piece of one that lies apart from the whole is left out,
    /// since it is a copy from a change of code that was cut short, and never runs.
    pub(super) fn allocators(&self) -> impl Iterator<Item = &Arc<Library>> {
        let is_whole = |library: &Library| {
            let ends = [library.code().start, Address(library.code().end.0.saturating_sub(1))];
            ends.into_iter().all(|end| {
                matches!(self.ranges.get(end), Some((_, Code::Library(it)))
                    if (it.stamp(), it.bias()) == (library.stamp(), library.bias()))
            })
        };
        self.libraries().filter(move |library| {
            let mut copies = self.libraries().filter(|other| other.stamp() == library.stamp());
            library.allocator_file().is_some()
                && (is_whole(library) || !copies.any(|it| is_whole(it)))
        })
    }

    /// Whether any of an allocator's probes would lie in a copy of its code, where no uprobe reaches.
    pub(super) fn is_out_of_reach(&self, library: &Library) -> bool {
        let is_copy = |(mapping, code): &Piece| matches!(code, Code::Library(it) if it.inode() != mapping.inode);
        self.ranges.iter().any(|(_, piece)| is_copy(piece))
            && library.entry_points().any(|address| self.ranges.get(address).is_some_and(is_copy))
    }

    pub(super) fn covers(&self, address: Address) -> bool {
        self.ranges.get(address).is_some()
    }

    /// The frame at an address and its rule, as the kernel would find them.
    pub(super) fn locate(&self, pc: Address) -> (Frame, Rule) {
        let piece = self.departed.0.get(pc).or_else(|| self.ranges.get(pc));
        let frame = piece.map_or(CodeRange::NONE, |it| code_range(it, &self.ranges)).frame(pc.0);
        match piece {
            Some((_, Code::Library(library))) => {
                (frame, library.binary().rule(ElfAddress(frame.address())))
            }
            Some((_, Code::Gate(_) | Code::Opaque | Code::Unreadable)) | None => {
                (frame, Rule::UNKNOWN)
            }
        }
    }

    /// Gives a stack the binaries that its frames lie in.
    pub(super) fn attach_binaries(&self, stack: &mut RawStack) {
        stack.frames.iter_mut().for_each(gate_rules::restore);
        for frame in stack.frames.iter().filter(|frame| frame.module().is_file()) {
            if stack.binary_of(*frame).is_none() {
                let binary = || self.meanings.get(&frame.module())?.binary.as_ref()?.upgrade();
                stack.binaries.extend(binary().map(|binary| (frame.module(), binary)));
            }
        }
    }

    /// Lets go of what was needed only until the turn that began at this instant.
    pub(super) fn on_turn(&mut self, began: Instant) {
        self.table.drop_retired(began);
        if self.departed.1 < began {
            self.departed.0 = RangeMap::default();
        }
        self.loader.forget_recent();
        for meaning in self.meanings.values_mut() {
            meaning.binary.take_if(|binary| binary.strong_count() == 0);
        }
    }

    pub(super) fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}

fn code_range((mapping, code): &Piece, all: &RangeMap<Piece>) -> CodeRange {
    match code {
        Code::Library(library) => CodeRange::new(library.module().id(), library.bias()),
        Code::Gate(allocator) => {
            let module = match allocator.and_then(|address| all.get(address)) {
                Some((_, Code::Library(library))) => Some(library.module().id()),
                Some((_, Code::Gate(_) | Code::Opaque | Code::Unreadable)) | None => None,
            };
            gate_rules::code_range(mapping.range.start, module)
        }
        Code::Opaque | Code::Unreadable => CodeRange::NONE,
    }
}

/// The kernel's reports and `/proc` may spell one path differently, so the paths are not compared.
fn is_same(a: &Mapping, b: &Mapping) -> bool {
    (&a.range, a.offset, a.inode) == (&b.range, b.offset, b.inode)
}
