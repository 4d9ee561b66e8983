//! `memtrace heap`, against programs that know what they have lost and what they hold.

mod daemon;
mod groups;
mod holders;
mod live;
mod safety;

use memtrace_tests::{Running, memtrace, stdout_of};
use serde_json::Value;

/// A scan that memtrace makes by itself, as JSON.
fn scan(pid: &str, options: &[&str]) -> Value {
    let mut heap = memtrace(&["heap", "--format", "json", "--pid", pid]);
    serde_json::from_str(&stdout_of(heap.args(options))).unwrap()
}

/// The same with holders, of a target that has gone to sleep.
fn scan_at_rest(target: &Running) -> Value {
    target.wait_until_asleep();
    scan(&target.pid(), &["--holders"])
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap_or_else(|| panic!("{list} is no list")).iter()
}

/// The largest group whose `field` has this value.
fn group<'a>(scan: &'a Value, field: &str, value: impl Into<Value>) -> &'a Value {
    let value = value.into();
    let found = items(&scan["groups"]).find(|group| group[field] == value);
    found.unwrap_or_else(|| panic!("no group has the {field} {value}: {scan:#}"))
}

/// The largest holder whose name begins so.
fn holder<'a>(scan: &'a Value, name: &str) -> &'a Value {
    let found = items(&scan["holders"]).find(|it| it["name"].as_str().unwrap().starts_with(name));
    found.unwrap_or_else(|| panic!("{name} is not among {:#}", scan["holders"]))
}

fn notices(report: &Value) -> String {
    report["notices"].to_string()
}
