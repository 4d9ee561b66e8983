//! From what is known of a library's functions to a gate's file and its patches.

use bytemuck::{Pod, Zeroable};
use memtrace_common::address::{Address, Bias};
use memtrace_common::arch::Rule;

use crate::arch::stub;
use crate::layout::{ALLOCATOR_CODE, FILE_BYTES, MANIFEST, STUBS};
use crate::redirect::{self, AllocatorTable, Redirect};
use crate::{GatePlan, GatedFunction, Operation, Prologue, runtime};

/// Every later version must still be able to undo a manifest that begins with this.
const MAGIC: [u8; 8] = *b"mtgate\x00\x01";

const MAX_JUMP_BYTES: usize = 5;

/// One jump, and the bytes that it replaces.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Patch {
    pub address: Address,
    length: u8,
    original: [u8; MAX_JUMP_BYTES],
    jump: [u8; MAX_JUMP_BYTES],
    _padding: [u8; 5],
}

impl Patch {
    pub fn original(&self) -> &[u8] {
        &self.original[..MAX_JUMP_BYTES.min(self.length.into())]
    }

    pub fn jump(&self) -> &[u8] {
        &self.jump[..MAX_JUMP_BYTES.min(self.length.into())]
    }
}

/// The code that leads from a function to its stub.
pub(crate) struct Jumps {
    pub(crate) at_site: Vec<u8>,
    /// Where only a short jump fits at the site, it leads to this long one.
    pub(crate) in_padding: Option<(Address, Vec<u8>)>,
}

/// The machine code of one stub.
pub(crate) struct StubCode {
    pub(crate) bytes: Vec<u8>,
    pub(crate) entry: u64,
    /// The unwind rules, each by the offset in `bytes` from which it holds.
    pub(crate) rules: Vec<(u64, Rule)>,
}

/// A gate as it is to lie in one process.
#[derive(Default)]
pub struct GateImage {
    pub file: Vec<u8>,
    /// Long jumps for dead padding. They go in first and stay, since a thread may stand on one.
    pub pads: Vec<(Address, Vec<u8>)>,
    /// The patches of the functions that free come first, so that no sampled block's free is ever missed.
    pub patches: Vec<Patch>,
    /// These come in the same order as the patches do.
    pub redirects: Vec<Redirect>,
    /// What each function must begin with, once its patch is undone.
    pub prologues: Vec<(Address, Vec<u8>)>,
    /// The unwind rules of the stubs, by offset in the file.
    pub(crate) rules: Vec<(u64, Rule)>,
}

impl GateImage {
    /// The gate at `gate`, for the library moved by `bias`. `None` if it is out of a jump's reach.
    pub fn build(plan: &GatePlan, Bias(bias): Bias, Address(gate): Address) -> Option<Self> {
        let (mut image, mut stubs) = (Self::default(), Vec::new());
        let mut functions = Vec::from_iter(&plan.functions);
        functions.sort_by_key(|function| match function.operation {
            Operation::Free | Operation::OnHeap(_) => 0,
            Operation::Resize | Operation::ResizeInPlace => 1,
            _ => 2,
        });
        for function in functions {
            let stub = image.add_stub(&mut stubs, function, bias, gate)?;
            image.patch(&function.prologue, bias, stub)?;
        }
        let moved = plan
            .allocator_code
            .iter()
            .map(|code| [code.start, code.end].map(|address| address.wrapping_add(bias)));
        image.write_file(moved.collect(), &stubs, gate).map(|()| image)
    }

    /// The gate at `gate` for CPython's tables of functions. A request for more than `largest` bytes goes on
    /// to `malloc`, and is left to that.
    pub fn for_tables(
        tables: &[AllocatorTable],
        largest: Option<u32>,
        Address(gate): Address,
    ) -> Option<Self> {
        let (mut image, mut stubs) = (Self::default(), Vec::new());
        for (redirect, function) in redirect::plan(tables, largest) {
            let stub = Address(image.add_stub(&mut stubs, &function, 0, gate)?);
            image.redirects.push(Redirect { stub, ..redirect });
        }
        image.write_file(Vec::new(), &stubs, gate).map(|()| image)
    }

    /// Returns the address at which the new stub is entered.
    fn add_stub(
        &mut self,
        stubs: &mut Vec<u8>,
        function: &GatedFunction,
        bias: u64,
        gate: u64,
    ) -> Option<u64> {
        let start = STUBS.start + stubs.len() as u64;
        let StubCode { bytes, entry, rules } = stub::assemble(function, bias, gate, gate + start)?;
        self.rules.extend(rules.into_iter().map(|(offset, rule)| (start + offset, rule)));
        stubs.extend(bytes);
        stubs.resize(stubs.len().next_multiple_of(64), stub::TRAP);
        Some(entry)
    }

    fn write_file(&mut self, mut code: Vec<[u64; 2]>, stubs: &[u8], gate: u64) -> Option<()> {
        code.push([gate, gate + FILE_BYTES]);
        self.file = vec![0; FILE_BYTES as usize];
        let manifest = [&MAGIC[..], &list(&self.patches), &list(&self.redirects)].concat();
        for (section, bytes) in [
            (0..ALLOCATOR_CODE.start, runtime::code()),
            (ALLOCATOR_CODE, &list(&code)),
            (STUBS, stubs),
            (MANIFEST, &manifest),
        ] {
            self.file[section.start as usize..section.end as usize]
                .get_mut(..bytes.len())?
                .copy_from_slice(bytes);
        }
        Some(())
    }

    fn patch(&mut self, prologue: &Prologue, bias: u64, stub: u64) -> Option<()> {
        let Jumps { at_site, in_padding } = stub::jumps(prologue, bias, stub)?;
        let (length, mut original, mut jump) = (at_site.len(), [0; _], [0; _]);
        original[..length].copy_from_slice(
            &prologue.bytes[(prologue.site - prologue.entry) as usize..][..length],
        );
        jump[..length].copy_from_slice(&at_site);
        let address = Address(prologue.site.wrapping_add(bias));
        self.patches.push(Patch {
            address,
            length: length as u8,
            original,
            jump,
            _padding: [0; 5],
        });
        self.pads.extend(in_padding);
        self.prologues.push((Address(prologue.entry.wrapping_add(bias)), prologue.bytes.clone()));
        Some(())
    }
}

/// A count, and then the items.
fn list<T: Pod>(items: &[T]) -> Vec<u8> {
    [&(items.len() as u64).to_le_bytes(), bytemuck::cast_slice::<T, u8>(items)].concat()
}

/// Takes such a list from the start of `bytes`.
fn take_list<T: Pod>(bytes: &mut &[u8]) -> Option<Vec<T>> {
    let count = u64::from_le_bytes(*bytes.split_off(..8)?.first_chunk()?) as usize;
    let items = bytes.split_off(..count.checked_mul(size_of::<T>())?)?;
    Some(items.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
}

fn manifest_of(file: &[u8]) -> Option<(Vec<Patch>, Vec<Redirect>)> {
    let mut rest = file.get(MANIFEST.start as usize..)?.strip_prefix(&MAGIC)?;
    Some((take_list(&mut rest)?, take_list(&mut rest).unwrap_or_default()))
}

/// The patches that a gate's file lists, whoever wrote it.
pub fn patches_in(file: &[u8]) -> Vec<Patch> {
    manifest_of(file).unwrap_or_default().0
}

/// The same for its redirects.
pub fn redirects_in(file: &[u8]) -> Vec<Redirect> {
    manifest_of(file).unwrap_or_default().1
}
