//! The `pclntab`, as Go has laid it out since 1.20 and as `runtime/symtab.go` reads it.

use std::ops::Range;

use gimli::{EndianSlice, LittleEndian, Reader};

use crate::machine::Machine;

/// The header begins with a magic number, the size of an instruction's unit, and that of a pointer.
pub(super) fn magic(machine: Machine) -> [u8; 8] {
    [0xf1, 0xff, 0xff, 0xff, 0, 0, machine.instruction_unit(), 8]
}

/// The index of that unit's byte.
const INSTRUCTION_UNIT: usize = 6;

/// The words of the header.
const COUNT: usize = 1;
pub(super) const NAMES: usize = 4;
const UNITS: usize = 5;
const FILES: usize = 6;
const VALUES: usize = 7;
const FUNCTIONS: usize = 8;

/// The fields of a `_func`, which have four bytes each. Its `pcdata` and `funcdata` follow.
const NAME: usize = 1;
const FRAME_SIZES: usize = 4;
const FILE_NUMBERS: usize = 5;
const LINES: usize = 6;
const PCDATA_COUNT: usize = 7;
const UNIT: usize = 8;
const ID_AND_FLAGS: usize = 10;
const FIELDS: usize = 11;
const INLINE_INDICES: usize = 2;
const INLINE_TREE: usize = 3;

const MAX_NAME_BYTES: usize = 4096;

/// Where the table lies in its file.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) header: usize,
    /// The offset of the data from which each function counts its tree of inlined calls, if that is known.
    pub(super) trees: Option<usize>,
    /// The address from which functions are counted.
    pub(super) text: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    file: &'a [u8],
    place: Place,
}

#[derive(Clone)]
pub(super) struct GoFunction<'a> {
    table: Table<'a>,
    record: &'a [u8],
    code: Range<u64>,
}

/// A function that has been inlined.
pub(super) struct InlinedCall<'a> {
    pub(super) name: &'a [u8],
    pub(super) id: u8,
    /// The address of an instruction whose line is that of the call.
    pub(super) call_site: u64,
}

fn number(bytes: &[u8], index: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.as_chunks().0.get(index)?) as usize)
}

fn string(bytes: &[u8], offset: usize) -> Option<&[u8]> {
    let rest = bytes.get(offset..)?;
    Some(&rest[..memchr::memchr(0, &rest[..rest.len().min(MAX_NAME_BYTES)])?])
}

impl<'a> Table<'a> {
    pub(super) fn new(file: &'a [u8], place: Place) -> Self {
        Self { file, place }
    }

    pub(super) fn header(self, word: usize) -> Option<usize> {
        Some(usize::from_le_bytes(*self.file.get(self.place.header..)?.as_chunks().0.get(word)?))
    }

    fn part(self, word: usize) -> &'a [u8] {
        let start = self.header(word).and_then(|offset| offset.checked_add(self.place.header));
        start.and_then(|start| self.file.get(start..)).unwrap_or_default()
    }

    /// Each entry has a function's start and the offset of its record. The last has only the end of all.
    fn index(self) -> &'a [[u8; 8]] {
        let entries = self.part(FUNCTIONS).as_chunks().0;
        self.header(COUNT).and_then(|count| entries.get(..=count)).unwrap_or_default()
    }

    fn function(self, [entry, next]: &[[u8; 8]; 2]) -> Option<GoFunction<'a>> {
        let [start, end] =
            [entry, next].map(|it| self.place.text + number(it, 0).unwrap_or(0) as u64);
        let record = self.part(FUNCTIONS).get(number(entry, 1)?..)?;
        (start < end).then_some(GoFunction { table: self, record, code: start..end })
    }

    /// Damage ends the list early, so the functions that it has never overlap.
    pub(super) fn functions(self) -> impl Iterator<Item = GoFunction<'a>> {
        self.index().array_windows().map_while(move |entries| self.function(entries))
    }

    pub(super) fn function_at(self, address: u64) -> Option<GoFunction<'a>> {
        let (index, offset) = (self.index(), address.checked_sub(self.place.text)? as usize);
        let after = index.partition_point(|entry| number(entry, 0) <= Some(offset));
        self.function(index.get(after.checked_sub(1)?..)?.first_chunk()?)
    }

    pub(super) fn function_named(self, name: &str) -> Option<GoFunction<'a>> {
        self.functions().find(|function| function.name() == name.as_bytes())
    }
}

impl<'a> GoFunction<'a> {
    pub(super) fn code(&self) -> Range<u64> {
        self.code.clone()
    }

    pub(super) fn name(&self) -> &'a [u8] {
        number(self.record, NAME)
            .and_then(|at| string(self.table.part(NAMES), at))
            .unwrap_or_default()
    }

    /// Its `FuncID`, its `FuncFlag`, a byte of padding, and the number of its `funcdata`.
    fn marks(&self) -> [u8; 4] {
        (number(self.record, ID_AND_FLAGS).unwrap_or(0) as u32).to_le_bytes()
    }

    pub(super) fn id(&self) -> u8 {
        self.marks()[0]
    }

    /// Whether it is the outermost function of a stack.
    pub(super) fn is_top_frame(&self) -> bool {
        self.marks()[1] & 1 != 0
    }

    /// Whether it sets the stack pointer in ways that [`Self::frame_sizes`] does not show.
    pub(super) fn switches_stacks(&self) -> bool {
        self.marks()[1] & 2 != 0
    }

    /// The value that a field's table gives each stretch of the code. The table is pairs of variable-length
    /// numbers: the change of the value, in zigzag form, and the length of the stretch.
    fn values(&self, field: usize) -> impl Iterator<Item = (Range<u64>, i32)> + use<'a> {
        let start = number(self.record, field).filter(|&offset| offset != 0);
        let bytes = start.and_then(|at| self.table.part(VALUES).get(at..)).unwrap_or_default();
        let mut reader = EndianSlice::new(bytes, LittleEndian);
        let unit =
            self.table.file.get(self.table.place.header + INSTRUCTION_UNIT).map_or(0, |&it| it);
        let mut next = move || reader.read_uleb128().ok();
        let (code, mut position, mut value) = (self.code(), self.code.start, -1_i32);
        std::iter::from_fn(move || {
            let change = next().filter(|&change| change != 0 || position == code.start)? as u32;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            let length = next()?.checked_mul(unit.into())?;
            let end =
                position.checked_add(length).filter(|&end| position < end && end <= code.end)?;
            Some((std::mem::replace(&mut position, end)..end, value))
        })
    }

    fn value_at(&self, field: usize, address: u64) -> Option<usize> {
        self.values(field).find(|(range, _)| range.contains(&address))?.1.try_into().ok()
    }

    /// How many bytes each stretch of the code has on the stack, below its return address.
    pub(super) fn frame_sizes(&self) -> impl Iterator<Item = (Range<u64>, i32)> + use<'a> {
        self.values(FRAME_SIZES)
    }

    pub(super) fn file_at(&self, address: u64) -> Option<&'a [u8]> {
        let index = number(self.record, UNIT)? + self.value_at(FILE_NUMBERS, address)?;
        string(self.table.part(FILES), number(self.table.part(UNITS), index)?)
    }

    pub(super) fn line_at(&self, address: u64) -> Option<u32> {
        self.value_at(LINES, address).map(|line| line as u32)
    }

    /// The first stretch of the code that belongs to an inlined function.
    pub(super) fn first_inlined(&self) -> Option<u64> {
        (number(self.record, PCDATA_COUNT)? > INLINE_INDICES).then_some(())?;
        self.values(FIELDS + INLINE_INDICES)
            .find(|(_, index)| *index >= 0)
            .map(|(range, _)| range.start)
    }

    /// The innermost function that is inlined at an address.
    pub(super) fn inlined_at(&self, address: u64) -> Option<InlinedCall<'a>> {
        let pcdata = number(self.record, PCDATA_COUNT)?;
        (pcdata > INLINE_INDICES && usize::from(self.marks()[3]) > INLINE_TREE).then_some(())?;
        let index = self.value_at(FIELDS + INLINE_INDICES, address)?;
        let tree = self.table.place.trees? + number(self.record, FIELDS + pcdata + INLINE_TREE)?;
        let call = self.table.file.get(tree + 16 * index..)?;
        let (names, name) = (self.table.part(NAMES), number(call, 1)?);
        let call_site = self.code.start + number(call, 2)? as u64;
        // A name begins after the end of another, and that tells a real tree from other data.
        let is_sound =
            self.code.contains(&call_site) && (name == 0 || names.get(name - 1) == Some(&0));
        is_sound.then_some(InlinedCall { name: string(names, name)?, id: call[0], call_site })
    }
}
