//! The offsets of the fields that are read, for each release. They come from `offsetof` on its headers,
//! and stay the same in all its patch releases, since compiled extensions depend on them.

use bytemuck::Zeroable;
use memtrace_binary::Interpreter;
use memtrace_common::address::Bias;
use memtrace_common::walk::python::{Marking, Walker};

use super::lines::LineFormat;

/// An object's header is this much longer in a free-threaded build.
const FREE_THREADED_HEADER: u64 = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub(super) walker: Walker,
    pub(super) lines: LineFormat,
    pub(super) object_type: u64,
    pub(super) type_name: u64,
    pub(super) bytes_data: u64,
    pub(super) string_state: u64,
    /// The first of a string's three bits for `kind`. Its `compact` and `ascii` follow them.
    pub(super) string_kind_bit: u32,
    /// The characters of a string that is not ASCII.
    pub(super) wide_data: u64,
    /// The size of an arena, where the interpreter uses pymalloc.
    pub(super) arena_bytes: Option<u64>,
    /// From 3.12 on, the table of the raw domain in `_PyRuntime`. Those of mem and of objects follow it.
    pub(super) runtime_allocators: Option<u64>,
    /// `PyCode_Type.tp_basicsize`, by which the rest is checked.
    code_bytes: u64,
}

impl Layout {
    /// `None` unless the release is known, and the interpreter was built with the usual layout.
    pub(super) fn of(interpreter: &Interpreter, bias: Bias) -> Option<Self> {
        let mut layout =
            Self::of_release(interpreter.minor_version?, interpreter.is_free_threaded)?;
        layout.walker.eval_loop =
            interpreter.eval_loop.clone().map(|it| [bias.apply(it.start).0, it.end.0 - it.start.0]);
        let basic_size = interpreter.code_type.get(layout.type_name as usize / 8 + 1)?;
        (*basic_size == layout.code_bytes).then_some(layout)
    }

    /// Each release is described by what it has changed.
    pub(super) fn of_release(minor: u8, is_free_threaded: bool) -> Option<Self> {
        let mut layout = Self::of_3_9();
        let changes: [fn(&mut Self); 5] =
            [Self::in_3_10, Self::in_3_11, Self::in_3_12, Self::in_3_13, Self::in_3_14];
        changes
            .get(..usize::from(minor).checked_sub(9)?)?
            .iter()
            .for_each(|change| change(&mut layout));
        if is_free_threaded {
            layout.without_gil(minor);
        }
        Some(layout)
    }

    fn of_3_9() -> Self {
        let walker = Walker {
            marking: Marking::BY_CODE,
            pool_bytes: 4 << 10,
            state_thread_id: 176,
            current_frame: 24,
            frame_previous: 24,
            frame_code: 32,
            frame_instruction: 104,
            code_first_line: 40,
            code_file: 104,
            code_name: 112,
            code_lines: 120,
            object_length: 16,
            ascii_data: 48,
            ..Walker::zeroed()
        };
        Self {
            walker,
            lines: LineFormat::Starts,
            object_type: 8,
            type_name: 24,
            bytes_data: 32,
            string_state: 32,
            string_kind_bit: 2,
            wide_data: 72,
            arena_bytes: Some(256 << 10),
            runtime_allocators: None,
            code_bytes: 176,
        }
    }

    fn in_3_10(&mut self) {
        let it = &mut self.walker;
        (it.marking, it.state_cframe, it.cframe_previous) = (Marking::CFRAME_FOR_EACH, 48, 8);
        (it.frame_instruction, it.pool_bytes) = (96, 16 << 10);
        (self.lines, self.arena_bytes) = (LineFormat::Lengths, Some(1 << 20));
    }

    fn in_3_11(&mut self) {
        let it = &mut self.walker;
        (it.marking, it.state_cframe, it.cframe_previous) = (Marking::CFRAME_FOR_SEVERAL, 56, 16);
        (it.state_thread_id, it.is_frame_in_cframe, it.current_frame) = (152, 1, 8);
        (it.frame_previous, it.frame_instruction, it.frame_kind) = (48, 56, 68);
        // From here on the name is the qualified one.
        (it.code_file, it.code_name, it.code_lines) = (112, 128, 136);
        (it.code_first_line, it.code_bytecode) = (72, 184);
        (self.lines, self.code_bytes) = (LineFormat::Locations, 184);
    }

    fn in_3_12(&mut self) {
        let it = &mut self.walker;
        (it.marking, it.state_thread_id, it.current_frame) = (Marking::ENTRY_FRAME, 136, 0);
        (it.frame_code, it.frame_previous, it.frame_kind) = (0, 8, 70);
        (it.code_first_line, it.code_version, it.code_bytecode) = (68, 92, 192);
        (it.ascii_data, self.wide_data) = (40, 56);
        (self.runtime_allocators, self.code_bytes) = (Some(96), 192);
    }

    fn in_3_13(&mut self) {
        let it = &mut self.walker;
        (it.state_thread_id, it.is_frame_in_cframe, it.current_frame) = (152, 0, 72);
        (it.code_bytecode, self.code_bytes, self.runtime_allocators) = (200, 200, Some(704));
    }

    fn in_3_14(&mut self) {
        let it = &mut self.walker;
        it.frame_kind = 74;
        (it.code_bytecode, self.code_bytes, self.runtime_allocators) = (208, 208, Some(880));
    }

    /// Such a build takes all its objects from a mimalloc of its own.
    fn without_gil(&mut self, minor: u8) {
        let it = &mut self.walker;
        (it.pool_bytes, self.arena_bytes) = (0, None);
        let in_code =
            [&mut it.code_first_line, &mut it.code_version, &mut it.code_file, &mut it.code_name];
        let at_its_end = [&mut it.code_lines, &mut it.code_bytecode, &mut self.code_bytes];
        let in_strings =
            [&mut it.ascii_data, &mut self.wide_data, &mut self.string_state, &mut self.bytes_data];
        let in_others = [&mut it.object_length, &mut self.object_type, &mut self.type_name];
        for offset in in_code.into_iter().chain(at_its_end).chain(in_strings).chain(in_others) {
            *offset += FREE_THREADED_HEADER;
        }
        if minor >= 14 {
            (it.frame_copy, it.frame_kind, it.code_copies) = (72, 78, 224);
            (it.code_bytecode, self.code_bytes, self.string_kind_bit) = (232, 232, 8);
        }
    }
}
