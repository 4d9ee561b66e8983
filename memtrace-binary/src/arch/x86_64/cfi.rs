//! Translates a row of DWARF's call frame information into a rule of ours.

use gimli::{
    CfaRule, EhFrame, EndianSlice, LittleEndian, Operation, Register, RegisterRule,
    UnwindExpression, UnwindTableRow, Vendor, X86_64,
};
use memtrace_common::arch::{Cfa, Rule, Saved};

pub(crate) const VENDOR: Vendor = Vendor::Default;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// `None` if the row says something that a rule cannot.
pub(crate) fn translate(row: &UnwindTableRow<usize>, section: &EhFrame<Bytes<'_>>) -> Option<Rule> {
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

/// What the comparison with gimli must know of this processor.
#[cfg(test)]
pub(crate) mod oracle {
    use memtrace_common::arch::Registers;

    use super::*;

    pub(crate) const LOADER: &str = "ld-linux-x86-64.so.2";
    pub(crate) const RETURN_ADDRESS: Register = X86_64::RA;
    pub(crate) const FRAME_POINTER: Register = X86_64::RBP;
    /// After a step by this rule, the stack pointer is what the frame pointer was.
    pub(crate) const BY_FRAME_POINTER: Rule = Rule::new(Cfa::BP, 0);

    /// Whether a rule keeps a frame pointer that is saved so far from the frame address.
    pub(crate) fn can_keep(offset: i64) -> bool {
        (-1000..0).contains(&offset)
    }

    /// The same registers, for our step and for gimli.
    pub(crate) fn frame_at(pc: u64) -> (Registers, [(Register, u64); 4]) {
        let [sp, bp, bx] = [0x7000_0000, 0x7100_0000, 0x7200_0000];
        let values = [(X86_64::RSP, sp), (X86_64::RBP, bp), (X86_64::RBX, bx), (X86_64::RA, pc)];
        (Registers::new(pc, sp, bp, bx), values)
    }
}
