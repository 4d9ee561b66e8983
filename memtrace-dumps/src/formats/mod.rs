//! Tells a dump's format by its first bytes, unpacks it, and hands it to that format's parser.

mod go_text;
mod gperftools;
mod jemalloc;
mod lines;
mod maps;
mod pprof;
#[cfg(test)]
mod tests;
mod wire;

use std::io::{self, ErrorKind, Read};

use flate2::read::MultiGzDecoder;

use crate::dump::Dump;
use crate::figures::Figures;
use crate::problem::Problem;

/// A file's format is told from this much of it, so that a large file of another kind is not read.
const HEAD_BYTES: u64 = 4096;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const MAX_TEXT_BYTES: u64 = 1 << 30;
/// Protobuf takes many times its size once it is decoded.
const MAX_PPROF_BYTES: u64 = 128 << 20;
/// No real total comes near this, and below it a float holds every whole number.
const MAX_TOTAL: f64 = (1_u64 << 53) as f64;

#[derive(Clone, Copy)]
enum Syntax {
    Jemalloc,
    Gperftools,
    Pprof,
}

/// Reads one dump, which may be compressed with gzip.
pub(crate) fn read(mut input: impl Read) -> Result<Dump, Problem> {
    let mut magic = Vec::new();
    input.by_ref().take(2).read_to_end(&mut magic).map_err(Problem::Unreadable)?;
    let input = magic.chain(input);
    let dump = match magic == GZIP_MAGIC {
        true => read_plain(MultiGzDecoder::new(input))?,
        false => read_plain(input)?,
    };
    let mut total = Figures::default();
    dump.parts.iter().flat_map(|part| &part.samples).for_each(|sample| total += sample.figures);
    if total.largest() > MAX_TOTAL {
        return Err(Problem::Damaged("its figures are larger than any process's".to_owned()));
    }
    Ok(dump)
}

fn read_plain(mut input: impl Read) -> Result<Dump, Problem> {
    let mut bytes = Vec::new();
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut bytes).map_err(read_failure)?;
    let syntax = recognize(&bytes)?;
    let limit = match syntax {
        Syntax::Jemalloc | Syntax::Gperftools => MAX_TEXT_BYTES,
        Syntax::Pprof => MAX_PPROF_BYTES,
    };
    input.take(limit + 1 - bytes.len() as u64).read_to_end(&mut bytes).map_err(read_failure)?;
    if bytes.len() as u64 > limit {
        return Err(Problem::TooLarge { what: "unpacked, it takes", limit });
    }
    // A path in the list of mappings may be in any encoding, so bytes that are not UTF-8 are no error.
    let text = || encoding_rs::UTF_8.decode(&bytes).0;
    match syntax {
        Syntax::Jemalloc => jemalloc::parse(&text()),
        Syntax::Gperftools => gperftools::parse(&text()),
        Syntax::Pprof => pprof::parse(&bytes),
    }
}

fn recognize(head: &[u8]) -> Result<Syntax, Problem> {
    let text = encoding_rs::UTF_8.decode(head).0;
    let text = text.trim_start();
    let magics = [
        (jemalloc::MAGIC, Syntax::Jemalloc),
        (gperftools::MAGIC, Syntax::Gperftools),
        (gperftools::WARNING, Syntax::Gperftools),
    ];
    if head.is_empty() {
        Err(Problem::Empty)
    } else if let Some(&(_, syntax)) = magics.iter().find(|(magic, _)| text.starts_with(magic)) {
        Ok(syntax)
    } else if !text.is_empty() && magics.iter().any(|(magic, _)| magic.starts_with(text)) {
        Err(Problem::CutShort("it ends inside its first line"))
    } else if wire::resembles_pprof(head) {
        Ok(Syntax::Pprof)
    } else {
        Err(Problem::Unknown)
    }
}

/// Only the gzip decoder gives the first two kinds of error.
fn read_failure(error: io::Error) -> Problem {
    match error.kind() {
        ErrorKind::UnexpectedEof => Problem::CutShort("its gzip stream has no end"),
        ErrorKind::InvalidInput | ErrorKind::InvalidData => Problem::Damaged(error.to_string()),
        _ => Problem::Unreadable(error),
    }
}
