//! The rows of stacks and of their locations.

use rusqlite::{Connection, Row, params};

use super::encoding::{decode_locations, encode_locations};
use crate::record::{Location, LocationId, Stack, StackId, Update};
use crate::trace::TraceId;
use crate::{Error, Result};

/// Stepping over this many rows costs about as much as a search from the root of the table.
const MAX_STEPS: u32 = 16;

pub(super) fn save(db: &Connection, update: &Update) -> Result<()> {
    let trace = update.trace.id;
    let mut insert = db.prepare_cached("REPLACE INTO locations VALUES (?, ?, ?)")?;
    for (id, location) in &update.locations {
        insert.execute(params![trace, id.0, serde_json::to_string(location)?])?;
    }
    let mut insert = db.prepare_cached("INSERT INTO stacks VALUES (?, ?, ?, ?)")?;
    for (id, stack) in &update.stacks {
        let cut = stack.cut.as_ref().map(serde_json::to_string).transpose()?;
        insert.execute(params![trace, id.0, cut, encode_locations(&stack.locations)])?;
    }
    Ok(())
}

pub(super) fn each_stack(
    db: &Connection,
    trace: TraceId,
    ids: &[StackId],
    mut visit: impl FnMut(usize, &Stack) -> Result<()>,
) -> Result<()> {
    let mut stack = Stack::default();
    let read = |index, row: &Row<'_>| {
        let cut = row.get_ref(1)?.as_str_or_null().map_err(Error::damaged)?;
        stack.cut = cut.map(serde_json::from_str).transpose()?;
        decode_locations(row.get_ref(2)?.as_blob().map_err(Error::damaged)?, &mut stack.locations)?;
        visit(index, &stack)
    };
    each_row(db, "SELECT id, cut, locations FROM stacks", trace, ids, |id| id.0, read)
}

pub(super) fn each_location(
    db: &Connection,
    trace: TraceId,
    ids: &[LocationId],
    mut visit: impl FnMut(usize, Location) -> Result<()>,
) -> Result<()> {
    let read = |index, row: &Row<'_>| {
        visit(index, serde_json::from_str(row.get_ref(1)?.as_str().map_err(Error::damaged)?)?)
    };
    each_row(db, "SELECT id, location FROM locations", trace, ids, |id| id.0, read)
}

/// Visits the row of each of the `ids`, which must not descend, with its index in `ids`. IDs that lie
/// close together are read in one scan. The first column that `select` names is the ID.
fn each_row<Id: Copy>(
    db: &Connection,
    select: &str,
    trace: TraceId,
    ids: &[Id],
    number: impl Fn(Id) -> u32,
    mut visit: impl FnMut(usize, &Row<'_>) -> Result<()>,
) -> Result<()> {
    let mut select =
        db.prepare_cached(&format!("{select} WHERE trace = ? AND id >= ? ORDER BY id"))?;
    let mut index = 0;
    for close in ids.chunk_by(|&a, &b| number(b).wrapping_sub(number(a)) <= MAX_STEPS) {
        let (mut rows, end) = (select.query((trace, number(close[0])))?, index + close.len());
        while index < end {
            let row = rows.next()?.ok_or(rusqlite::Error::QueryReturnedNoRows)?;
            let found: u32 = row.get(0)?;
            if found > number(ids[index]) {
                return Err(rusqlite::Error::QueryReturnedNoRows.into());
            }
            while index < end && number(ids[index]) == found {
                visit(index, row)?;
                index += 1;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Cut;
    use crate::store::schema;
    use crate::trace::Trace;

    fn stack(trace: TraceId, id: u32) -> Stack {
        let locations = (0..id % 5).map(|depth| LocationId(id * depth + trace.0)).collect();
        Stack { locations, cut: id.is_multiple_of(3).then_some(Cut::Lost) }
    }

    /// Reads some stacks of the first of two traces. Each has those below 100, except for 50.
    fn read(ids: &[u32]) -> Result<Vec<(u32, Stack)>> {
        let db = Connection::open_in_memory()?;
        schema::create(&db, true)?;
        for id in [TraceId(1), TraceId(2)] {
            let stacks = (0..50).chain(51..100).map(|it| (StackId(it), stack(id, it))).collect();
            let trace = Trace { id, ..Trace::default() };
            save(&db, &Update { trace, stacks, ..Update::default() })?;
        }
        let (ids, mut found) = (Vec::from_iter(ids.iter().copied().map(StackId)), Vec::new());
        each_stack(&db, TraceId(1), &ids, |index, stack| {
            found.push((ids[index].0, stack.clone()));
            Ok(())
        })?;
        Ok(found)
    }

    #[test]
    fn each_id_gets_its_own_row_whether_it_is_near_the_last_or_far() {
        let ids = [0, 1, 1, 4, 20, 49, 51, 99];
        assert_eq!(read(&ids).unwrap(), ids.map(|id| (id, stack(TraceId(1), id))));
    }

    #[test]
    fn a_missing_row_is_an_error() {
        for ids in [&[50][..], &[49, 50, 51], &[99, 100]] {
            assert!(read(ids).is_err(), "{ids:?}");
        }
    }
}
