//! The rows of stacks and of their locations.

use rusqlite::{Connection, params};

use super::encoding::{decode_locations, encode_locations};
use crate::Result;
use crate::record::{Location, LocationId, Stack, StackId, Update};
use crate::trace::TraceId;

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

pub(super) fn stack(db: &Connection, trace: TraceId, id: StackId) -> Result<Stack> {
    let (cut, locations): (Option<String>, Vec<u8>) = db
        .prepare_cached("SELECT cut, locations FROM stacks WHERE trace = ? AND id = ?")?
        .query_row((trace, id.0), |row| row.try_into())?;
    Ok(Stack {
        locations: decode_locations(&locations)?,
        cut: cut.as_deref().map(serde_json::from_str).transpose()?,
    })
}

pub(super) fn location(db: &Connection, trace: TraceId, id: LocationId) -> Result<Location> {
    let json: String = db
        .prepare_cached("SELECT location FROM locations WHERE trace = ? AND id = ?")?
        .query_row((trace, id.0), |row| row.get(0))?;
    Ok(serde_json::from_str(&json)?)
}
