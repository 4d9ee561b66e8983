//! Reads what a frame needs of a code object: its name, its file and its table of lines.

use memtrace_common::memory::Memory;
use memtrace_common::walk::python::PythonFrame;
use memtrace_profile::record::Function;

use super::layout::Layout;
use super::lines::LineFormat;
use crate::target::TargetMemory;

const MAX_CHARACTERS: u64 = 1024;
const MAX_TABLE_BYTES: u64 = 1 << 20;

pub(super) struct Code {
    name: String,
    file: String,
    first_line: u32,
    format: LineFormat,
    table: Vec<u8>,
}

impl Code {
    /// `None` if the frame's code object has been freed since, or if the walk had gone astray.
    pub(super) fn read(frame: PythonFrame, layout: &Layout, memory: &TargetMemory) -> Option<Self> {
        let (walker, objects) = (&layout.walker, Objects { layout, memory });
        (walker.identity(frame.code, memory) == frame.identity).then_some(())?;
        let field = |offset| memory.read(frame.code + offset);
        Some(Self {
            name: objects.string(field(walker.code_name)?)?,
            file: objects.string(field(walker.code_file)?)?,
            first_line: field(walker.code_first_line)? as u32,
            format: layout.lines,
            table: objects.bytes(field(walker.code_lines)?).unwrap_or_default(),
        })
    }

    /// About how much memory this takes.
    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + self.name.len() + self.file.len() + self.table.len()
    }

    /// From 3.13 on the interpreter puts a frame of its own under `__init__`, which it never shows.
    pub(super) fn is_hidden(&self) -> bool {
        self.first_line == 0 && self.name == "__init__"
    }

    pub(super) fn function_at(&self, instruction: u32) -> Function {
        let instruction = Some(instruction).filter(|&it| it != PythonFrame::NO_INSTRUCTION);
        let line = instruction.and_then(|it| self.format.line(&self.table, self.first_line, it));
        Function { name: self.name.clone(), file: Some(self.file.clone()), line }
    }
}

struct Objects<'a> {
    layout: &'a Layout,
    memory: &'a TargetMemory,
}

impl Objects<'_> {
    /// The length of an object, if its type has this name.
    fn length(&self, object: u64, type_name: &str) -> Option<u64> {
        let kind = self.memory.read(object.checked_add(self.layout.object_type)?)?;
        (self.memory.string_at(kind.checked_add(self.layout.type_name)?)? == type_name)
            .then_some(())?;
        self.memory.read(object + self.layout.walker.object_length)
    }

    fn bytes(&self, object: u64) -> Option<Vec<u8>> {
        let length = self.length(object, "bytes").filter(|&length| length <= MAX_TABLE_BYTES)?;
        self.memory.copy(object + self.layout.bytes_data, length as usize)
    }

    /// A string has one, two or four bytes for each character, as its widest one needs.
    fn string(&self, object: u64) -> Option<String> {
        let length = self.length(object, "str")?.min(MAX_CHARACTERS);
        let state =
            self.memory.read(object + self.layout.string_state)? >> self.layout.string_kind_bit;
        let (width, is_compact, is_ascii) = (state & 7, state & 8 != 0, state & 16 != 0);
        (is_compact && [1, 2, 4].contains(&width)).then_some(())?;
        let data =
            object + if is_ascii { self.layout.walker.ascii_data } else { self.layout.wide_data };
        let character = |index| {
            let number = self.memory.number(data + index * width, width)? as u32;
            Some(char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER))
        };
        (0..length).map(character).collect()
    }
}
