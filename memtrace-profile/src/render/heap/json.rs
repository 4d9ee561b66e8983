//! A scan for a script.

use serde_json::{Value, json};

use crate::analysis::scan::Scan;
use crate::survey::heap::{Call, Group, SampledStack};
use crate::survey::reach::Reach;
use crate::time::rfc3339;

/// The fields of a reach stand beside those of what it is about.
fn with_reach(mut value: Value, reach: Option<&Reach>) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut value, json!(reach)) {
        fields.extend(more);
        fields.insert("verdict".to_owned(), json!(reach.map(Reach::fate)));
    }
    value
}

fn names(calls: &[Call]) -> Vec<&str> {
    calls.iter().map(|call| &*call.function).collect()
}

fn group(group: &Group) -> Value {
    let value = json!({
        "size": group.size,
        "blocks": group.blocks,
        "bytes": group.bytes,
        "type": group.type_name,
        "shape": group.shape,
        "library": group.library,
        "structure": group.structure,
        "looks_like": group.likeness.as_ref().map(|it| names(&it.calls)),
        "likeness": group.likeness,
    });
    with_reach(value, group.reach.as_ref())
}

fn stack(SampledStack { calls, reach }: &SampledStack) -> Value {
    with_reach(json!({ "stack": names(calls), "calls": calls }), Some(reach))
}

/// With a `count`, only so many of the groups and of the holders.
pub fn json(Scan { subject, at_ms, heap, notices }: &Scan, count: Option<usize>) -> Value {
    let count = count.unwrap_or(usize::MAX);
    let mut value = json!({
        "subject": subject,
        "at": rfc3339(*at_ms),
        "allocators": heap.allocators,
        "blocks": heap.blocks,
        "bytes": heap.bytes,
        "groups": heap.groups.iter().take(count).map(group).collect::<Value>(),
        "structures": heap.structures,
        "notices": notices,
    });
    let Some(holding) = &heap.holding else { return value };
    value["has_verdict"] = holding.has_verdict.into();
    value["passes"] = holding.passes.into();
    value["paths"] = json!(holding.paths);
    value["stacks"] = holding.stacks.iter().map(stack).collect();
    let mut reach = holding.reach.clone();
    reach.holders.truncate(count);
    with_reach(value, Some(&reach))
}
