//! A scan for a terminal.

use std::io::{self, Write};

use super::outline::{Outline, Row};
use crate::analysis::scan::Scan;

pub fn write_text(scan: &Scan, count: usize, out: &mut dyn Write) -> io::Result<()> {
    let Outline { answer, moment, groups, holders, stacks } = Outline::new(scan, count);
    writeln!(out, "{answer}\n\n{moment}")?;
    write_table(["bytes", "blocks", "size", "what"], &groups, out)?;
    write_table(
        ["bytes", "blocks", "", "holder, and the way to most of its bytes"],
        &holders,
        out,
    )?;
    write_table(["", "sampled", "", "stack that allocates today"], &stacks, out)
}

fn write_table(heads: [&str; 4], rows: &[Row], out: &mut dyn Write) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    let size_width = rows
        .iter()
        .map(|row| row.size.len() + 2)
        .max()
        .filter(|_| !heads[2].is_empty())
        .map_or(0, |it| it.max(6));
    let mut line = |[bytes, blocks, size, title]: [&str; 4], indent: &str| {
        writeln!(out, "{bytes:>10} {blocks:>10}{size:>size_width$}  {indent}{title}")
    };
    line(heads, "")?;
    for Row { bytes, blocks, size, title, details, is_part } in rows {
        let indent = if *is_part { "  " } else { "" };
        line([bytes, blocks, size, title], indent)?;
        details.iter().try_for_each(|detail| line(["", "", "", &format!("  {detail}")], indent))?;
    }
    Ok(())
}
