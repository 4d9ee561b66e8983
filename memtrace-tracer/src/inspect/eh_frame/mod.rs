//! Compiles `.eh_frame` into rows that the unwinding step can follow.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry,
    LittleEndian, Operation, Register, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, UnwindTableRow, X86_64,
};
use memtrace_common::unwind::{Cfa, Rule, Saved};

use super::elf::{Elf, MAX_ADDRESS};
use super::x86_64::derive;

/// A shorter gap between functions is padding.
const MIN_GAP_BYTES: u64 = 16;
/// A longer one is not worth decoding, and is crossed by frame pointer.
const MAX_GAP_BYTES: u64 = 16 << 20;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

#[derive(Default)]
pub(super) struct UnwindTable {
    pub(super) rows: Vec<(u64, Rule)>,
    /// Addresses at which functions begin or end.
    pub(super) boundaries: Vec<u64>,
    covered: Vec<Range<u64>>,
}

/// Damage ends the table early: what came before it is still good.
pub(super) fn compile(elf: &Elf<'_>) -> UnwindTable {
    let mut table = UnwindTable::default();
    let Some((address, bytes)) = locate(elf) else {
        return table;
    };
    let section = EhFrame::new(bytes, LittleEndian);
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
        let header = elf.segments(object::elf::PT_GNU_EH_FRAME, 0).next()?.address;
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
        let mut done = range.start;
        if let Ok(mut rows) = function.rows(section, bases, context) {
            while let Ok(Some(row)) = rows.next_row() {
                if row.start_address() < row.end_address().min(range.end) {
                    let rule = translate(row, section).unwrap_or(Rule::new(Cfa::UNSUPPORTED, 0));
                    self.rows.push((row.start_address(), rule));
                }
                done = row.end_address();
            }
        }
        if done < range.end {
            self.rows.push((done, Rule::new(Cfa::UNSUPPORTED, 0)));
        }
    }

    /// Gives rows to the code that has none, from its instructions if `may_derive`, and sorts all.
    pub(super) fn fill_gaps(&mut self, elf: &Elf<'_>, may_derive: bool) {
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
        self.rows.dedup_by_key(|row| row.1);
        self.rows.shrink_to_fit();

        self.boundaries.extend(derived.functions);
        self.boundaries.extend(text.iter().flat_map(|text| [text.start, text.end]));
        self.boundaries.sort_unstable();
        self.boundaries.dedup();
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

fn translate(row: &UnwindTableRow<usize>, section: &EhFrame<Bytes<'_>>) -> Option<Rule> {
    match row.register(X86_64::RA) {
        Some(RegisterRule::Offset(-8)) => {}
        None | Some(RegisterRule::Undefined) => return Some(Rule::new(Cfa::OUTERMOST, 0)),
        Some(_) => return None,
    }
    let mut rule = match *row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => {
            let bases = [(X86_64::RSP, Cfa::SP), (X86_64::RBP, Cfa::BP), (X86_64::RBX, Cfa::BX)];
            let (_, cfa) = bases.into_iter().find(|base| base.0 == register)?;
            Rule::new(cfa, offset.try_into().ok()?)
        }
        CfaRule::Expression(expression) => recognize(&operations(expression, section)?)?,
    };
    let saved = |register: Register| match row.register(register) {
        None | Some(RegisterRule::SameValue) => Saved::UNCHANGED,
        Some(RegisterRule::Offset(offset)) => Saved::at(offset),
        Some(RegisterRule::Expression(expression)) => {
            match operations(expression, section).as_deref() {
                Some([Operation::RegisterOffset { register: X86_64::RBP, offset: 0, .. }])
                    if rule.cfa == Cfa::AT_BP =>
                {
                    Saved::AT_BP
                }
                _ => Saved::LOST,
            }
        }
        Some(_) => Saved::LOST,
    };
    (rule.bp, rule.bx) = (saved(X86_64::RBP), saved(X86_64::RBX));
    Some(rule)
}

fn operations<'a>(
    expression: UnwindExpression<usize>,
    section: &EhFrame<Bytes<'a>>,
) -> Option<Vec<Operation<Bytes<'a>>>> {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut operations = expression.get(section).ok()?.operations(encoding);
    std::iter::from_fn(|| operations.next().transpose()).collect::<Result<_, _>>().ok()
}

/// Compilers and linkers emit only a few shapes of expression for the frame address.
fn recognize(expression: &[Operation<Bytes<'_>>]) -> Option<Rule> {
    use Operation::{
        And, Deref, Ge, Plus, PlusConstant, RegisterOffset, Shl, UnsignedConstant as Constant,
    };
    let [RegisterOffset { register, offset, .. }, ref rest @ ..] = *expression else {
        return None;
    };
    let (cfa, extra) = match (register, rest) {
        (X86_64::RSP, [Deref { .. }]) => (Cfa::AT_SP, 0),
        (X86_64::RBP, [Deref { .. }]) => (Cfa::AT_BP, 0),
        (X86_64::RSP, [Deref { .. }, PlusConstant { value }]) => (Cfa::AT_SP, *value),
        (X86_64::RBP, [Deref { .. }, PlusConstant { value }]) => (Cfa::AT_BP, *value),
        (
            X86_64::RSP,
            [
                RegisterOffset { register: X86_64::RA, offset: 0, .. },
                Constant { value: 15 },
                And,
                Constant { value },
                Ge,
                Constant { value: 3 },
                Shl,
                Plus,
            ],
        ) => (Cfa::PLT, *value),
        _ => return None,
    };
    Some(Rule { extra: extra.try_into().ok()?, ..Rule::new(cfa, offset.try_into().ok()?) })
}

#[cfg(test)]
mod tests;
