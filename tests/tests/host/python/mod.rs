//! Python frames and Python's small objects, on real interpreters with no flags that help.

mod frames;
mod leaks;
mod objects;

use std::process::Command;

use memtrace_tests::{Running, command, program};

/// Debian's interpreter is stripped, and has libpython linked in.
const DEBIAN: &str = "/usr/bin/python3";

/// `release` is one that conda-forge serves, such as `3.13` or `freethreading-3.14`.
fn conda(release: &str) -> String {
    program(&format!("python-{release}/bin/python3"))
}

fn script(name: &str) -> String {
    program(&format!("source/python/{name}"))
}

/// The interpreter for which the wheels were installed, set to find them.
fn with_wheels(arguments: &[&str]) -> Command {
    let mut python = command(&[&[&*conda("3.13")], arguments].concat());
    python.env("PYTHONPATH", program("site-packages")).env("PYTHONDONTWRITEBYTECODE", "1");
    python
}

/// Has one of the scripts run these functions in turn.
fn run(python: &mut Running, functions: &[&str]) {
    for function in functions {
        python.send(function);
        python.read_until("done");
    }
}

macro_rules! on {
    ($($name:ident: $python:expr),*) => {$(
        mod $name {
            #[test]
            fn frames_are_the_interpreters_own() {
                crate::python::frames::assert_all_equal(&[&$python]);
            }

            #[test]
            fn each_line_holds_what_tracemalloc_says() {
                crate::python::objects::assert_lines_equal(&$python);
            }
        }
    )*};
}

on!(debian: crate::python::DEBIAN, python_3_13: crate::python::conda("3.13"));

mod slow {
    on!(
        python_3_9: crate::python::conda("3.9"),
        python_3_10: crate::python::conda("3.10"),
        python_3_12: crate::python::conda("3.12"),
        python_3_14: crate::python::conda("3.14"),
        free_threaded_3_13: crate::python::conda("freethreading-3.13"),
        free_threaded_3_14: crate::python::conda("freethreading-3.14")
    );

    #[test]
    fn python_3_8_and_python_3_15_get_native_frames_and_a_notice() {
        ["3.8", "3.15"]
            .map(super::conda)
            .iter()
            .for_each(|python| super::frames::assert_unknown(python));
    }
}
