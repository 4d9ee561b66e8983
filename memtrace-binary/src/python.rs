//! Recognizes a CPython interpreter by what it exports, which survives stripping.

use std::collections::BTreeMap;
use std::ops::Range;

use memtrace_common::address::ElfAddress;

use crate::arch::operands;
use crate::code::branch_targets;
use crate::elf::{Elf, FunctionSymbol};

/// The eval loop of a real interpreter is far shorter.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// The low byte of `Py_Version` in a final release. The layout may change up to the first candidate.
const FIRST_CANDIDATE: u8 = 0xc0;

#[derive(Clone, Debug)]
pub struct Interpreter {
    /// This is 12 for Python 3.12, and `None` before 3.9 or for an alpha or a beta.
    pub minor_version: Option<u8>,
    pub is_free_threaded: bool,
    /// The first words of `PyCode_Type`, among which is the size of a code object.
    pub code_type: [u64; 8],
    /// The code of the eval loop, and the part that the compiler has split off as cold.
    pub eval_loop: [Range<ElfAddress>; 2],
    pub runtime: Option<ElfAddress>,
    /// Up to 3.11, the tables of functions for the raw, the mem and the object domain.
    pub allocator_tables: Option<[ElfAddress; 3]>,
}

impl Interpreter {
    /// `boundaries` are the addresses at which functions begin or end, in ascending order.
    pub(crate) fn find(
        elf: &Elf<'_>,
        functions: &[FunctionSymbol<'_>],
        boundaries: &[u64],
    ) -> Option<Self> {
        let around = |address: u64| {
            let after = boundaries.partition_point(|&boundary| boundary <= address);
            Some(*boundaries[..after].last()?..*boundaries.get(after)?)
        };
        let function = |name: &str| {
            let range = around(functions.iter().find(|it| it.name == name.as_bytes())?.address)?;
            let length = (range.end - range.start).min(MAX_FUNCTION_BYTES);
            Some((elf.bytes_from(range.start).get(..length as usize)?, range))
        };
        function("PyObject_Malloc")?;
        let code_type = elf.bytes_from(elf.variable("PyCode_Type")?).get(..64)?;

        let (code, hot) = function("_PyEval_EvalFrameDefault").unwrap_or_default();
        let mut others: BTreeMap<_, u32> = BTreeMap::new();
        let targets = branch_targets(code, hot.start).filter(|to| !hot.contains(to));
        targets
            .filter_map(around)
            .for_each(|it| *others.entry((it.start, it.end)).or_default() += 1);
        let cold = others
            .into_iter()
            .max_by_key(|&(_, count)| count)
            .map_or(0..0, |((start, end), _)| start..end);

        // Each of these calls its table's second word with the first, and may load them in either order.
        let table = |name: &str| {
            let (code, range) = function(name)?;
            let mut variables = operands::variables(code, range.start);
            let (first, second) = (variables.next()?, variables.next());
            let is_context = second == Some(first.wrapping_add(8));
            Some(ElfAddress(if is_context { first } else { first.wrapping_sub(8) }))
        };
        let tables =
            || Some([table("PyMem_RawMalloc")?, table("PyMem_Malloc")?, table("PyObject_Malloc")?]);
        let minor_version = minor_version(elf);
        Some(Self {
            minor_version,
            is_free_threaded: function("_Py_DecRefShared").is_some(),
            code_type: bytemuck::pod_read_unaligned(code_type),
            eval_loop: [hot, cold].map(|it| ElfAddress(it.start)..ElfAddress(it.end)),
            runtime: elf.variable("_PyRuntime").map(ElfAddress),
            allocator_tables: minor_version.filter(|&minor| minor < 12).and_then(|_| tables()),
        })
    }
}

/// `Py_Version` came with 3.11. The two releases before are known by a variable that each has added.
fn minor_version(elf: &Elf<'_>) -> Option<u8> {
    match elf.variable("Py_Version").map(|address| elf.bytes_from(address)) {
        Some(&[FIRST_CANDIDATE..=u8::MAX, _, minor, 3, ..]) => Some(minor),
        Some(_) => None,
        None if elf.variable("PyExc_EncodingWarning").is_some() => Some(10),
        None => elf.variable("Py_GenericAliasType").map(|_| 9),
    }
}
