//! Compiles `.eh_frame` into rows that the unwinding step can follow.

mod fibers;

use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian,
    UnwindContext, UnwindSection,
};
use memtrace_common::arch::{Cfa, Rule};

pub(crate) use self::fibers::BEFORE_FIBER_EXIT;
use crate::arch::cfi;
use crate::arch::fiber::GLIBC_EXIT;
use crate::arch::frame::MIN_GAP_BYTES;
use crate::code::derive;
use crate::elf::{ANY_FLAGS, Elf, FunctionSymbol, MAX_ADDRESS};

/// A gap longer than this is not worth decoding, and is crossed by frame pointer.
const MAX_GAP_BYTES: u64 = 16 << 20;
/// Short functions without a frame are all over a file, so to decode them reads most of its code from
/// disk. That is done up to this size, which covers libc and the libraries that switch stacks.
const MAX_TEXT_TO_SEARCH_BYTES: u64 = 16 << 20;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

#[derive(Default)]
pub(crate) struct UnwindTable {
    pub(crate) rows: Vec<(u64, Rule)>,
    /// Addresses at which functions begin or end.
    pub(crate) boundaries: Vec<u64>,
    covered: Vec<Range<u64>>,
    /// The short functions whose rows show no frame, and those that never take their frame down.
    /// Only these can begin or end a fiber.
    frameless: Vec<u64>,
    without_epilogue: Vec<u64>,
}

/// A function that another table than `.eh_frame` describes.
pub(crate) struct KnownFunction {
    pub(crate) code: Range<u64>,
    pub(crate) rows: Vec<(u64, Rule)>,
}

/// Gives every address of the file a rule. Code that is neither in `.eh_frame` nor `known` gets its
/// rules from its instructions if `may_derive`, and is otherwise crossed by frame pointer.
pub(crate) fn compile(
    elf: &Elf<'_>,
    functions: &[FunctionSymbol<'_>],
    known: Vec<KnownFunction>,
    may_derive: bool,
) -> UnwindTable {
    let mut table = read(elf);
    for KnownFunction { code, rows } in known {
        table.covered.push(code);
        table.rows.extend(rows);
    }
    table.boundaries.extend(functions.iter().map(|function| function.address));
    let derived = table.fill_gaps(elf, may_derive);
    table.end_fibers(elf, functions, derived);
    table.rows.dedup_by_key(|row| row.1);
    table.rows.shrink_to_fit();
    table
}

/// Damage ends the table early. What came before it is still good.
fn read(elf: &Elf<'_>) -> UnwindTable {
    let mut table = UnwindTable::default();
    let Some((address, bytes)) = locate(elf) else {
        return table;
    };
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_vendor(cfi::VENDOR);
    let bases = BaseAddresses::default().set_eh_frame(address);
    let (mut entries, mut context) = (section.entries(&bases), UnwindContext::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(function) = partial.parse(EhFrame::cie_from_offset)
            && (1..MAX_ADDRESS).contains(&function.initial_address())
            && (1..MAX_ADDRESS).contains(&function.len())
        {
            table.add(&function, &section, &bases, &mut context);
        }
    }
    table
}

/// A file stripped of its section headers still has the segment that points here.
fn locate<'a>(elf: &Elf<'a>) -> Option<(u64, &'a [u8])> {
    elf.section_with_address(".eh_frame").or_else(|| {
        let header = elf.segments(object::elf::PT_GNU_EH_FRAME, ANY_FLAGS).next()?.address;
        let bases = BaseAddresses::default().set_eh_frame_hdr(header);
        let parsed = EhFrameHdr::new(elf.bytes_from(header), LittleEndian).parse(&bases, 8).ok()?;
        let address = parsed.eh_frame_ptr().direct().ok()?;
        Some((address, elf.bytes_from(address)))
    })
}

impl UnwindTable {
    fn add<'a>(
        &mut self,
        function: &FrameDescriptionEntry<Bytes<'a>>,
        section: &EhFrame<Bytes<'a>>,
        bases: &BaseAddresses,
        context: &mut UnwindContext<usize>,
    ) {
        let range = function.initial_address()..function.end_address();
        self.boundaries.extend([range.start, range.end]);
        self.covered.push(range.clone());
        if function.is_signal_trampoline() {
            return self.rows.push((range.start, Rule::new(Cfa::SIGNAL, 0)));
        }
        let (mut done, first_row) = (range.start, self.rows.len());
        if let Ok(mut rows) = function.rows(section, bases, context) {
            while let Ok(Some(row)) = rows.next_row() {
                if row.start_address() < row.end_address().min(range.end) {
                    let rule =
                        cfi::translate(row, section).unwrap_or(Rule::new(Cfa::UNSUPPORTED, 0));
                    self.rows.push((row.start_address(), rule));
                }
                done = row.end_address();
            }
        }
        if done < range.end {
            self.rows.push((done, Rule::new(Cfa::UNSUPPORTED, 0)));
        }
        let is_bare =
            |(_, rule): &(u64, Rule)| (rule.cfa, rule.offset) == (Cfa::SP, Rule::NO_FRAME.offset);
        let rows = &self.rows[first_row..];
        // Signing the return address adds a row, but no frame.
        let (bare, rest) = rows.split_at(rows.iter().take_while(|row| is_bare(row)).count());
        if !bare.is_empty()
            && function.len() <= fibers::MAX_DEAD_END_BYTES
            && !rest.iter().any(is_bare)
        {
            let kind =
                if rest.is_empty() { &mut self.frameless } else { &mut self.without_epilogue };
            kind.push(range.start);
        }
    }

    /// Gives rows to the code that has none, from its instructions if `may_derive`, and sorts all.
    /// Returns the functions that were found in that code.
    fn fill_gaps(&mut self, elf: &Elf<'_>, may_derive: bool) -> Vec<u64> {
        self.covered.sort_unstable_by_key(|range| range.start);
        self.boundaries.sort_unstable();
        let text = elf.text();
        let gaps: Vec<_> = text.iter().flat_map(|text| gaps(text, &self.covered)).collect();
        let (derivable, opaque): (Vec<_>, Vec<_>) =
            gaps.into_iter().partition(|gap| may_derive && gap.end - gap.start <= MAX_GAP_BYTES);
        let derived = derive::rows(
            |address| elf.bytes_from(address),
            &derivable,
            &self.boundaries,
            elf.entry(),
        );

        // Where two rows start at one address, the sort is stable and the earlier one wins.
        self.rows.extend(derived.rows);
        let unknown =
            opaque.iter().map(|gap| gap.start).chain(text.last().map(|text| text.end)).chain([0]);
        self.rows.extend(unknown.map(|address| (address, Rule::UNKNOWN)));
        self.rows.sort_by_key(|row| row.0);
        self.rows.dedup_by_key(|row| row.0);

        self.boundaries.extend(&derived.functions);
        self.boundaries.extend(text.iter().flat_map(|text| [text.start, text.end]));
        self.boundaries.sort_unstable();
        self.boundaries.dedup();
        derived.functions
    }

    /// Adds the rows at which the stacks of fibers end. `candidates` are the functions that
    /// `.eh_frame` does not cover.
    fn end_fibers(
        &mut self,
        elf: &Elf<'_>,
        functions: &[FunctionSymbol<'_>],
        mut candidates: Vec<u64>,
    ) {
        candidates.append(&mut self.without_epilogue);
        let text_bytes: u64 = elf.text().iter().map(|text| text.end - text.start).sum();
        if text_bytes <= MAX_TEXT_TO_SEARCH_BYTES {
            candidates.append(&mut self.frameless);
        } else {
            let of_glibc = functions.iter().filter(|function| function.name == GLIBC_EXIT);
            candidates.extend(of_glibc.map(|function| function.address));
        }
        let mut ends = fibers::rows(elf, &candidates, &self.boundaries);
        // The return from a signal handler has a made-up address too, but the stack goes on past it.
        ends.retain(|&(address, _)| {
            let before = &self.rows[..self.rows.partition_point(|row| row.0 <= address)];
            before.last().is_none_or(|row| row.1.cfa != Cfa::SIGNAL)
        });
        self.rows.splice(..0, ends);
        self.rows.sort_by_key(|row| row.0);
        self.rows.dedup_by_key(|row| row.0);
    }
}

fn gaps(text: &Range<u64>, covered: &[Range<u64>]) -> Vec<Range<u64>> {
    let (mut gaps, mut position) = (Vec::new(), text.start);
    let overlapping =
        covered.iter().filter(|range| range.end > text.start && range.start < text.end);
    for range in overlapping.chain([&(text.end..text.end)]) {
        if range.start >= position + MIN_GAP_BYTES {
            gaps.push(position..range.start);
        }
        position = position.max(range.end);
    }
    gaps
}

#[cfg(test)]
mod tests;
