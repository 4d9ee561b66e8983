//! What has been released keeps working: its files, its options and its messages. All may gain, and
//! none may lose. The lists in `released/` grow with each release.

use std::collections::BTreeSet;
use std::fs;

use memtrace_tests::{Scratch, Source, Truth, binary, command, stdout_of};
use serde_json::Value;

fn released(name: &str) -> String {
    format!("{}/released/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[track_caller]
fn assert_none_is_gone(name: &str, present: &BTreeSet<String>) {
    let listed = fs::read_to_string(released(name)).unwrap();
    let gone: Vec<&str> = listed.lines().filter(|line| !present.contains(*line)).collect();
    let now: Vec<&str> = present.iter().map(String::as_str).collect();
    assert!(
        gone.is_empty() && !listed.is_empty(),
        "gone from {name}: {gone:#?}\nThere is now:\n{}\n",
        now.join("\n")
    );
}

/// Whether `new` has all that `old` had.
fn holds(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| holds(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| holds(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn a_recording_of_format_1_gives_the_same_figures() {
    let scratch = Scratch::default();
    let recording = scratch.copy(released("format-1.memtrace"), "copy");
    let answers = fs::read_to_string(released("format-1.answers")).unwrap();
    assert!(answers.contains("session::copy_token"));
    for line in answers.lines() {
        let (question, old) = line.split_once('\t').unwrap();
        let new = recording.json(&question.split(' ').collect::<Vec<_>>());
        assert!(holds(&new, &serde_json::from_str(old).unwrap()), "{question}: {new}");
    }
}

/// The recording of format 1 was made on x86-64, so each processor reads one of the other's. This one is
/// of `heap.c`, beside what that program printed.
#[test]
fn a_recording_from_arm64_has_the_programs_own_figures() {
    let scratch = Scratch::default();
    let recording = scratch.copy(released("format-2-arm64.memtrace"), "copy");
    let report = recording.report(&[]);
    let printed = fs::read_to_string(released("format-2-arm64.truth")).unwrap();
    report.assert_exact(&Truth::parse(printed.lines()));
}

#[test]
fn every_command_option_and_value_is_still_there() {
    let help =
        |words: &[&str]| stdout_of(command(&[&binary(words[0])]).args(&words[1..]).arg("-h"));
    let listing = help(&["memtrace"]);
    let commands = listing
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let commands = commands
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name));
    let mut present = BTreeSet::new();
    for words in commands.map(|name| vec!["memtrace", name]).chain([vec!["memtraced"]]) {
        let text = help(&words).replace("\n  -", "\n      -");
        for entry in text.split("\n      -").skip(1) {
            let entry = format!("-{}", entry.split_whitespace().collect::<Vec<_>>().join(" "));
            let flags: Vec<&str> =
                entry.split([' ', ',']).take(3).filter(|word| word.starts_with('-')).collect();
            let values =
                entry.split_once("[possible values: ").and_then(|(_, rest)| rest.split(']').next());
            let values = values
                .into_iter()
                .flat_map(|values| values.split(", "))
                .map(|value| format!("{} {value}", flags[0]));
            present.extend(
                flags
                    .iter()
                    .map(|&flag| flag.to_owned())
                    .chain(values)
                    .map(|option| format!("{} {option}", words.join(" "))),
            );
        }
    }
    assert_none_is_gone("options", &present);
}

#[test]
fn every_call_field_and_value_of_the_schema_is_still_there() {
    let schema =
        fs::read_to_string(released("../../memtrace-api/proto/memtrace/v1/memtrace.proto"))
            .unwrap();
    let (mut scope, mut present) = (Vec::new(), BTreeSet::new());
    for line in schema.lines().map(|line| line.split("//").next().unwrap().trim()) {
        match line.strip_suffix(" {") {
            Some(opening) => scope.push(opening.rsplit(' ').next().unwrap()),
            None if line == "}" => _ = scope.pop(),
            None => present.extend(
                line.strip_suffix(';').map(|entry| format!("{}: {entry}", scope.join("."))),
            ),
        }
    }
    assert_none_is_gone("schema", &present);
}
