//! From a `Method*` to its name, its file and a line.

use anyhow::Result;
use memtrace_common::memory::Memory;
use memtrace_profile::record::Function;

use super::names;
use super::stream::Stream;
use super::structs::{Field, Structs};
use crate::target::TargetMemory;

const HAS_LINE_TABLE: u64 = 1;
const MAX_SYMBOL_BYTES: u64 = 1000;

/// Where the index of a class's file name is kept.
enum FileName {
    InPool(Field),
    InClass(Field),
}

pub(super) struct Methods {
    /// From JDK 20, compressed numbers avoid the byte zero.
    pub(super) has_biased_streams: bool,
    const_method: Field,
    const_method_bytes: u64,
    pool: Field,
    name_index: Field,
    code_size: Field,
    flags: Field,
    pool_bytes: u64,
    pool_length: Field,
    class: Field,
    class_name: Field,
    class_pool: Field,
    file_name: FileName,
    symbol_length: Field,
    symbol_body: Field,
}

impl Methods {
    pub(super) fn new(structs: &Structs, major: u64) -> Result<Self> {
        Ok(Self {
            has_biased_streams: major >= 20,
            const_method: structs.field("Method::_constMethod")?,
            const_method_bytes: structs.size("ConstMethod")?,
            pool: structs.field("ConstMethod::_constants")?,
            name_index: structs.field("ConstMethod::_name_index")?,
            code_size: structs.field("ConstMethod::_code_size")?,
            flags: structs.either("ConstMethod::_flags._flags", "ConstMethod::_flags")?,
            pool_bytes: structs.size("ConstantPool")?,
            pool_length: structs.field("ConstantPool::_length")?,
            class: structs.field("ConstantPool::_pool_holder")?,
            class_name: structs.field("Klass::_name")?,
            class_pool: structs.field("InstanceKlass::_constants")?,
            file_name: match structs.field("ConstantPool::_source_file_name_index") {
                Ok(field) => FileName::InPool(field),
                Err(_) => {
                    FileName::InClass(structs.field("InstanceKlass::_source_file_name_index")?)
                }
            },
            symbol_length: structs.field("Symbol::_length")?,
            symbol_body: structs.either("Symbol::_body", "Symbol::_body[0]")?,
        })
    }

    /// `None` if `method` does not lead to one.
    pub(super) fn function(
        &self,
        method: u64,
        bytecode: Option<u16>,
        memory: &TargetMemory,
    ) -> Option<Function> {
        let constant = self.const_method.get(method, memory)?;
        let pool = self.pool.get(constant, memory)?;
        let class = self.class.get(pool, memory)?;
        // Stray pointers do not lead back. A redefined class has a new pool, which does.
        if self.class.get(self.class_pool.get(class, memory)?, memory)? != class {
            return None;
        }
        let text = |index: u64| {
            (1..self.pool_length.get(pool, memory)?).contains(&index).then_some(())?;
            let entry = pool.checked_add(self.pool_bytes)?.checked_add(index.checked_mul(8)?)?;
            self.symbol(memory.read(entry)?, memory)
        };
        let class_name = self.symbol(self.class_name.get(class, memory)?, memory)?;
        let file = match self.file_name {
            FileName::InPool(field) => field.get(pool, memory),
            FileName::InClass(field) => field.get(class, memory),
        };
        Some(Function {
            name: names::qualified(&class_name, &text(self.name_index.get(constant, memory)?)?),
            file: file.and_then(text),
            line: bytecode.and_then(|bytecode| self.line(constant, bytecode, memory)),
        })
    }

    fn symbol(&self, symbol: u64, memory: &TargetMemory) -> Option<String> {
        // JDK 8 marks some of a pool's symbols in their lowest bit.
        let symbol = symbol & !1;
        let length = self.symbol_length.get(symbol, memory)?.min(MAX_SYMBOL_BYTES);
        memory.text(symbol.checked_add(self.symbol_body.offset)?, length as usize)
    }

    /// The table follows the bytecodes, which follow the `ConstMethod`.
    fn line(&self, constant: u64, bytecode: u16, memory: &TargetMemory) -> Option<u32> {
        let code_size = self.code_size.get(constant, memory)?;
        if self.flags.get(constant, memory)? & HAS_LINE_TABLE == 0
            || u64::from(bytecode) >= code_size
        {
            return None;
        }
        let table = constant.checked_add(self.const_method_bytes)?.checked_add(code_size)?;
        Stream::new(memory.bytes(table), self.has_biased_streams).line_of(bytecode)
    }
}
