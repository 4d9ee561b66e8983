//! Translates a row of DWARF's call frame information into a rule of ours.

use gimli::{
    AArch64, CfaRule, EhFrame, EndianSlice, LittleEndian, RegisterRule, UnwindTableRow, Vendor,
};
use memtrace_common::arch::{Cfa, Rule, Saved};

/// With this, gimli accepts `DW_CFA_AARCH64_negate_ra_state`. A rule need not know whether the return
/// address is signed, since the step clears those bits in any case.
pub(crate) const VENDOR: Vendor = Vendor::AArch64;

/// `None` if the row says something that a rule cannot.
pub(crate) fn translate(
    row: &UnwindTableRow<usize>,
    _: &EhFrame<EndianSlice<'_, LittleEndian>>,
) -> Option<Rule> {
    if row.register(AArch64::X30) == Some(RegisterRule::Undefined) {
        return Some(Rule::new(Cfa::OUTERMOST, 0));
    }
    let (cfa, bytes) = match *row.cfa() {
        CfaRule::RegisterAndOffset { register: AArch64::SP, offset } => (Cfa::SP, offset),
        CfaRule::RegisterAndOffset { register: AArch64::X29, offset } => (Cfa::FP, offset),
        _ => return None,
    };
    let [fp, lr] = [AArch64::X29, AArch64::X30].map(|register| match row.register(register) {
        None | Some(RegisterRule::SameValue) => Saved::UNCHANGED,
        Some(RegisterRule::Offset(offset)) => Saved::at(offset, bytes),
        Some(_) => Saved::LOST,
    });
    Some(Rule { fp, lr, ..Rule::new(cfa, bytes.try_into().ok()?) })
}

/// What the comparison with gimli must know of this processor.
#[cfg(test)]
pub(crate) mod oracle {
    use gimli::Register;
    use memtrace_common::arch::Registers;

    use super::*;

    pub(crate) const LOADER: &str = "ld-linux-aarch64.so.1";
    pub(crate) const RETURN_ADDRESS: Register = AArch64::X30;
    pub(crate) const FRAME_POINTER: Register = AArch64::X29;
    /// After a step by this rule, the stack pointer is what the frame pointer was.
    pub(crate) const BY_FRAME_POINTER: Rule = Rule { offset: 0, ..Rule::FRAMED };

    /// A rule must keep the frame pointer wherever that is saved.
    pub(crate) fn can_keep(_offset: i64) -> bool {
        true
    }

    /// The same registers, for our step and for gimli.
    pub(crate) fn frame_at(pc: u64) -> (Registers, [(Register, u64); 3]) {
        let [sp, fp, lr] = [0x7000_0000, 0x7100_0000, 0x7200_0000];
        let values = [(AArch64::SP, sp), (AArch64::X29, fp), (AArch64::X30, lr)];
        (Registers::new(pc, sp, fp, lr, 48), values)
    }
}
