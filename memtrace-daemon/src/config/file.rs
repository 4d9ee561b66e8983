//! Turns a TOML file into the arguments that it stands for, so that it cannot drift from the options.

use std::path::Path;

use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Command};
use memtrace_profile::text::read_saved;
use toml::{Table, Value};

/// Those that `given` does not hold already.
pub(super) fn arguments(
    path: &Path,
    command: &Command,
    given: &ArgMatches,
) -> Result<Vec<String>, String> {
    let text = read_saved(path).map_err(|error| error.to_string())?;
    let table: Table = text.parse().map_err(|error| format!("{error}"))?;
    let mut all = Vec::new();
    for (key, value) in &table {
        let name = key.replace('_', "-");
        let option = command.get_arguments().find(|option| option.get_long() == Some(&name));
        let option = option.filter(|_| !["config", "completions", "manual"].contains(&&*name));
        let option = option.ok_or_else(|| unknown(key, &name, command))?;
        if *key != name && table.contains_key(&name) {
            return Err(format!("`{key}` and `{name}` are the same key. Keep one"));
        }
        let one = |value: &Value| match (option.get_action().takes_values(), value) {
            (false, Value::Boolean(is_on)) => Ok(is_on.then(|| format!("--{name}"))),
            (false, _) => Err(format!("`{key}` takes true or false, without quotes")),
            (true, Value::String(text)) => Ok(Some(format!("--{name}={text}"))),
            (true, Value::Integer(number)) => Ok(Some(format!("--{name}={number}"))),
            (true, Value::Float(number)) => Ok(Some(format!("--{name}={number}"))),
            (true, _) => {
                Err(format!("`{key}` takes a value in quotes, not this {}", value.type_str()))
            }
        };
        let own: Vec<String> = match value {
            Value::Array(values) if matches!(option.get_action(), ArgAction::Append) => values
                .iter()
                .filter_map(|value| one(value).transpose())
                .collect::<Result<_, _>>()?,
            value => one(value)?.into_iter().collect(),
        };
        if let Err(error) = command.clone().try_get_matches_from(
            std::iter::once("memtraced").chain(own.iter().map(String::as_str)),
        ) {
            let error = error.to_string();
            return Err(format!(
                "`{key}`: {}",
                error.lines().next().unwrap_or_default().trim_start_matches("error: ")
            ));
        }
        if given
            .value_source(option.get_id().as_str())
            .is_none_or(|source| source == ValueSource::DefaultValue)
        {
            all.extend(own);
        }
    }
    Ok(all)
}

fn unknown(key: &str, name: &str, command: &Command) -> String {
    let refusal = command
        .clone()
        .try_get_matches_from(["memtraced", &format!("--{}", name.to_lowercase())])
        .err();
    let similar = refusal
        .and_then(|error| Some(error.get(clap::error::ContextKind::SuggestedArg)?.to_string()));
    let remedy = match similar {
        Some(option) => format!("Did you mean `{}`?", option.trim_start_matches('-')),
        None => {
            "Keys are the options of `memtraced --help`, in lower case and in no section".to_owned()
        }
    };
    format!("unknown key `{key}`. {remedy}")
}
