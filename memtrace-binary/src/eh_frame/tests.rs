//! Our rows and our step against gimli's own evaluation, at seeded addresses of real libraries.

use std::fs::File;

use gimli::{CfaRule, EvaluationResult, Location, RegisterRule, Value};
use memtrace_common::memory::{Memory, Outcome};

use super::*;
use crate::arch::cfi::oracle::{self, FRAME_POINTER, LOADER, RETURN_ADDRESS};
use crate::file::MappedFile;

/// Every word has a value that follows from its address, and is a plausible address itself.
struct Noise;

impl Memory for Noise {
    fn read(&self, address: u64) -> Option<u64> {
        Some(address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20 | 1 << 44)
    }
}

fn value_at(pc: u64, register: gimli::Register) -> Option<u64> {
    oracle::frame_at(pc).1.into_iter().find(|pair| pair.0 == register).map(|pair| pair.1)
}

/// `None` if it takes a register that a walk does not keep.
fn frame_address(rule: &CfaRule<usize>, pc: u64, section: &EhFrame<Bytes<'_>>) -> Option<u64> {
    let value = |register| value_at(pc, register);
    let expression = match *rule {
        CfaRule::RegisterAndOffset { register, offset } => {
            return Some(value(register)?.wrapping_add_signed(offset));
        }
        CfaRule::Expression(expression) => expression.get(section).unwrap(),
    };
    let mut evaluation = expression.evaluation(gimli::Encoding {
        address_size: 8,
        format: gimli::Format::Dwarf32,
        version: 4,
    });
    let mut state = evaluation.evaluate();
    loop {
        state = match state.unwrap() {
            EvaluationResult::RequiresRegister { register, .. } => {
                evaluation.resume_with_register(Value::Generic(value(register)?))
            }
            EvaluationResult::RequiresMemory { address, .. } => {
                evaluation.resume_with_memory(Value::Generic(Noise.read(address)?))
            }
            _ => break,
        };
    }
    let Location::Address { address } = evaluation.result()[0].location else { return None };
    Some(address)
}

#[test]
fn a_step_finds_the_caller_that_gimli_finds() {
    for library in ["libc.so.6", "libstdc++.so.6", LOADER, "libcrypto.so.3"] {
        let path = format!("/usr/lib/{}-linux-gnu/{library}", std::env::consts::ARCH);
        let image = MappedFile::new(File::open(path).unwrap()).unwrap();
        let elf = Elf::parse(image.bytes()).unwrap();
        let table = compile(&elf, &[], Vec::new(), true);
        let (address, bytes) = locate(&elf).unwrap();
        let (mut section, bases) =
            (EhFrame::new(bytes, LittleEndian), BaseAddresses::default().set_eh_frame(address));
        section.set_vendor(cfi::VENDOR);
        let (mut entries, mut context, mut seed) =
            (section.entries(&bases), UnwindContext::new(), 1);
        let (mut agreed, mut declined) = (0, 0);
        while let Some(entry) = entries.next().unwrap() {
            let CieOrFde::Fde(partial) = entry else { continue };
            let function = partial.parse(EhFrame::cie_from_offset).unwrap();
            for _ in (0..16).filter(|_| function.len() > 0 && !function.is_signal_trampoline()) {
                seed = Noise.read(seed + 1).unwrap();
                let pc = function.initial_address() + seed % function.len();
                let Ok(row) = function.unwind_info_for_address(&section, &bases, &mut context, pc)
                else {
                    continue;
                };
                let rule = table.rows[table.rows.partition_point(|row| row.0 <= pc) - 1].1;
                let (mut registers, _) = oracle::frame_at(pc);
                match (registers.step(rule, &Noise), row.register(RETURN_ADDRESS)) {
                    (Ok(()), saved) => {
                        let cfa = frame_address(row.cfa(), pc, &section).unwrap();
                        let at = |offset| Noise.read(cfa.wrapping_add_signed(offset));
                        let caller = match saved {
                            Some(RegisterRule::Offset(offset)) => at(offset),
                            _ => value_at(pc, RETURN_ADDRESS),
                        };
                        let found = (registers.sp, Some(registers.pc + 1));
                        assert_eq!(found, (cfa, caller), "{library}+{pc:#x}");
                        if let Some(RegisterRule::Offset(offset)) = row.register(FRAME_POINTER)
                            && oracle::can_keep(offset)
                        {
                            registers.step(oracle::BY_FRAME_POINTER, &Noise).unwrap();
                            assert_eq!(Some(registers.sp), at(offset), "{library}+{pc:#x}");
                        }
                        agreed += 1;
                    }
                    (Err(Outcome::NoRule), _) => declined += 1,
                    (Err(Outcome::Complete), _) if rule == BEFORE_FIBER_EXIT => declined += 1,
                    (Err(Outcome::Complete), None | Some(RegisterRule::Undefined)) => agreed += 1,
                    other => panic!("{library}+{pc:#x}: {other:?}"),
                }
            }
        }
        assert!(
            agreed > 1000 && declined * 100 < agreed,
            "{library}: {agreed} agreed, {declined} declined"
        );
    }
}
