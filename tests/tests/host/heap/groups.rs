//! Groups, their types and their structures.

use memtrace_tests::{Running, assert_near, command, memtrace, program, stdout_of};
use serde_json::json;

use super::{group, items, notices, number, scan, scan_at_rest};

#[test]
fn a_cpp_class_is_named_through_its_vtable_also_in_a_stripped_program() {
    for name in ["kinds", "kinds-stripped", "kinds-fixed"] {
        let target = Running::target(&[&program(name)]);
        let (scan, truth) = (scan(&target.pid(), &[]), target.truth().0);
        for class in ["shop::Item", "shop::Coupon", "shop::Cart<shop::Item>"] {
            assert_eq!(group(&scan, "type", class)["blocks"], truth[class], "{class} in {name}");
        }
        let sizes: Vec<u64> = items(&scan["groups"]).map(|it| number(&it["bytes"])).collect();
        assert!(sizes.is_sorted_by(|a, b| a >= b) && sizes.iter().sum::<u64>() == scan["bytes"]);
        assert!(
            scan.get("lost_bytes").is_none()
                && group(&scan, "shape", "text")["looks_like"].is_null()
        );
    }
}

#[test]
fn zlib_streams_read_as_one_structure() {
    let target = Running::target(&[&program("kinds")]);
    let (scan, streams) = (scan(&target.pid(), &[]), target.truth().0["streams"]);
    let parts = items(&scan["groups"]).filter(|group| group["structure"] == 0);
    // A stream has itself, its state and four buffers.
    assert_eq!(parts.map(|group| number(&group["blocks"])).sum::<u64>(), 6 * streams);
    assert_eq!(scan["structures"][0]["count"], streams);
    let text = stdout_of(&mut memtrace(&["heap", "--pid", &target.pid(), "-n", "1"]));
    assert!(
        text.contains("3000 structures of libz.so.1") && text.contains("in smaller groups"),
        "{text}"
    );
    assert!(!text.contains("shop::"), "{text}");
}

const ORDERS: &str = "
import sys
class Order:
    def __init__(self, number): self.note = 'a note on order %d' % number * 3
class Slim:
    __slots__ = ('value',)
orders = [Order(number) for number in range(30000)]
slims = {number: Slim() for number in range(20000)}
print('ready', flush=True)
sys.stdin.readline()";

fn assert_python_types(python: &str) {
    for allocator in ["pymalloc", "malloc"] {
        let mut interpreter = command(&[python, "-c", ORDERS]);
        interpreter.env("PYTHONMALLOC", allocator);
        let mut target = Running::start(interpreter);
        target.read_until("ready");
        let scan = scan_at_rest(&target);
        let count = |name: &str| {
            items(&scan["groups"])
                .filter(|it| it["type"] == name)
                .map(|it| number(&it["blocks"]))
                .sum::<u64>()
        };
        // A few objects get a size of their own from Python or from glibc, and their groups are too small to be listed.
        assert!((29_950..=30_000).contains(&count("Order")), "{python} with {allocator}");
        assert!((19_950..=20_000).contains(&count("Slim")), "{python} with {allocator}");
        assert_near(count("str"), 35_000, 0.2);
        let orders = group(&scan, "type", "Order");
        assert_eq!((&orders["verdict"], &orders["lost_bytes"]), (&json!("held"), &json!(0)));
        assert!(items(&orders["holders"][0]["path"]).any(|it| it == "list"), "{orders:#}");
    }
}

#[test]
fn python_objects_have_their_types() {
    assert_python_types("/usr/bin/python3");
}

#[test]
fn python_3_13_objects_have_their_types() {
    assert_python_types(&program("python-3.13/bin/python3"));
}

mod slow {
    #[test]
    fn objects_of_python_3_9_python_3_12_python_3_14_and_python_3_15_have_their_types() {
        for release in ["3.9", "3.12", "3.14", "3.15"] {
            super::assert_python_types(&super::program(&format!("python-{release}/bin/python3")));
        }
    }
}

#[test]
fn a_jvms_inflaters_are_one_structure_that_its_java_heap_holds() {
    let mut java = Running::start(command(&["java", &program("source/java/Inflaters.java")]));
    java.read_until("ready");
    let scan = scan(&java.pid(), &["--holders"]);
    let states = group(&scan, "size", 7160);
    let structure = &scan["structures"][number(&states["structure"]) as usize];
    assert_near(number(&structure["count"]), 3000, 0.03);
    assert_eq!(
        (&states["lost_bytes"], &states["holders"][0]["name"]),
        (&json!(0), &json!("Java heap"))
    );
    assert!(notices(&scan).contains("only garbage points to it"), "{}", notices(&scan));
}
