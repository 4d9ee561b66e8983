//! An explanation for a script.

use serde_json::{Value, json};

use super::pair::Pair;
use crate::analysis::explain::Explanation;
use crate::survey::{Part, Subject, Usage};
use crate::time::rfc3339;

fn part_json(pair: Pair<'_>) -> Value {
    let mut value = json!(Part { parts: Vec::new(), ..pair.now().clone() });
    value["parts"] = pair.parts().map(part_json).collect();
    if let Some(change) = pair.change() {
        value["change_bytes"] = change.into();
    }
    value
}

fn add_subject(value: &mut Value, (subject, usage): &(Subject, Option<Usage>)) {
    value["limit_bytes"] = json!(usage.and_then(|usage| usage.limit_bytes));
    value["cgroup_bytes"] = json!(usage.map(|usage| usage.bytes));
    value["working_set_bytes"] = json!(usage.map(|usage| usage.working_set_bytes));
    value["subject"] = json!(subject);
}

pub fn json(explanation: &Explanation) -> Value {
    let mut root = part_json(Pair::root(explanation));
    root["limit_bytes"] = Value::Null;
    match &explanation.subjects[..] {
        [subject] => add_subject(&mut root, subject),
        subjects => subjects
            .iter()
            .enumerate()
            .for_each(|(index, it)| add_subject(&mut root["parts"][index], it)),
    }
    root["at"] = rfc3339(explanation.at_ms).into();
    root["since"] = json!(explanation.before.as_ref().map(|&(since, _)| rfc3339(since)));
    root["findings"] = json!(explanation.findings);
    root["notices"] = json!(explanation.notices);
    root
}
