//! Each census against the allocator's own figures, and each remedy against what it really gives back.

use std::process::Command;

use memtrace_tests::{
    Running, Tree, Truth, arch, assert_near, command, memtrace, program, status_bytes, stdout_of,
};

const MIB: u64 = 1 << 20;

/// A heap that `census.c` has left, and what memtrace says of it.
struct Heap {
    target: Running,
    truth: Truth,
    tree: Tree,
}

impl Heap {
    fn of(command: Command) -> Self {
        let mut target = Running::start(command);
        target.read_until("ready");
        // The program touches its last pages on the way to its wait.
        let resident = target.stopped_during(|| {
            let figures = || (rollup(&target, "Rss"), status_bytes(&target.pid(), "VmPTE"));
            let (before, tree) = (figures(), Tree::of_pid(&target.pid()));
            assert_eq!((tree.bytes, figures()), (before.0, before));
            tree
        });
        Self { truth: target.truth(), target, tree: resident }
    }

    fn shaped(allocator: &str, shape: &str) -> Self {
        Self::of(command(&[&program(&format!("census-{allocator}")), shape, "64"]))
    }

    /// What is in use and what is free, as the allocator counts, by memtrace and by the allocator.
    fn sizes(&self) -> [[u64; 2]; 2] {
        let found = ["malloc_in_use", "malloc_free"].map(|kind| self.tree.part(kind).size_bytes);
        [found, ["in_use", "free"].map(|name| self.truth.0[name])]
    }

    /// Has the allocator give back what it can, and returns how much that was.
    fn give_back(&mut self) -> u64 {
        let before = rollup(&self.target, "Anonymous");
        self.target.step();
        before.saturating_sub(rollup(&self.target, "Anonymous"))
    }

    fn assert_prediction(&mut self) {
        assert_near(self.tree.part("malloc_free").returnable_bytes, self.give_back(), 0.05);
    }
}

/// Unlike those of `status`, these figures are exact.
fn rollup(target: &Running, name: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", target.pid())).unwrap();
    let line = text.lines().find(|line| line.starts_with(&format!("{name}:"))).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

fn assert_equals_mallinfo(mut heap: Heap) {
    let ([found, told], malloc) = (heap.sizes(), heap.tree.part("malloc"));
    assert_eq!(found, told);
    assert_eq!(
        (malloc.count, malloc.arenas.len(), heap.tree.part("thread_stacks").count),
        (9, 9, 9)
    );
    for rows in [&malloc.arenas, &malloc.sizes] {
        let free = rows.iter().map(|row| row["free_bytes"].as_u64().unwrap()).sum::<u64>();
        assert_eq!(free, malloc.part("malloc_free").bytes);
    }
    heap.tree.assert_explained();
    heap.assert_prediction();
}

fn assert_with_glibc_in(libraries: &str) {
    let census = program("census-any-glibc");
    let loader = format!("{libraries}/{}", arch::LOADER);
    assert_equals_mallinfo(Heap::of(command(&[
        &loader,
        "--library-path",
        libraries,
        &census,
        "mixed",
        "64",
    ])));
}

#[test]
fn the_hosts_glibc_equals_mallinfo_shared_or_linked_in() {
    ["glibc", "glibc-static"]
        .into_iter()
        .for_each(|it| assert_equals_mallinfo(Heap::shaped(it, "mixed")));
}

#[test]
fn glibc_2_17_equals_mallinfo() {
    assert_with_glibc_in(&arch::conda_glibc("2.17"));
}

#[test]
fn glibc_2_28_equals_mallinfo() {
    assert_with_glibc_in(&arch::conda_glibc("2.28"));
}

#[test]
fn the_glibcs_of_debian_13_and_14_equal_mallinfo() {
    assert_with_glibc_in(&arch::debian_glibc("trixie"));
    assert_with_glibc_in(&arch::debian_glibc("forky"));
}

mod slow {
    #[test]
    fn the_glibc_of_debian_11_equals_mallinfo() {
        super::assert_with_glibc_in(&super::arch::libraries_in(&super::program("libc6-bullseye")));
    }
}

#[test]
fn jemalloc_is_within_3_percent_of_its_own_statistics() {
    for allocator in ["jemalloc", "jemalloc-static"] {
        let mut heap = Heap::shaped(allocator, "mixed");
        let [found, told] = heap.sizes();
        found.into_iter().zip(told).for_each(|(found, told)| assert_near(found, told, 0.03));
        heap.tree.assert_explained();
        heap.assert_prediction();
    }
}

#[test]
fn gperftools_and_musl_have_a_census_and_mimalloc_a_total() {
    let mut tcmalloc = Heap::shaped("tcmalloc", "mixed");
    assert_near(tcmalloc.sizes()[0][0], tcmalloc.truth.0["in_use"], 0.03);
    tcmalloc.assert_prediction();
    // musl rounds a block up by at most a quarter, and tells only what was asked for.
    let musl = Heap::shaped("musl", "mixed");
    assert_near(musl.sizes()[0][0], musl.truth.0["requested"] * 9 / 8, 0.12);
    assert_eq!(musl.tree.part("thread_stacks").count, 9);
    let mimalloc = Heap::shaped("mimalloc", "full-of-pages");
    assert_eq!(mimalloc.tree.part("malloc").name, "malloc (mimalloc)");
    // A huge page can make the heap much larger than its blocks, so the kernel tells its size.
    assert!(mimalloc.tree.total("malloc") >= 64 * MIB);
    assert_near(mimalloc.tree.total("malloc"), rollup(&mimalloc.target, "Anonymous"), 0.05);
    [tcmalloc, musl, mimalloc].iter().for_each(|heap| heap.tree.assert_explained());
}

#[test]
fn the_total_of_mimalloc_3_and_of_an_unknown_allocator_is_found() {
    let libraries = [
        format!("{}/lib/libmimalloc.so", program("mimalloc-3")),
        arch::libraries_in("/usr") + "/libtbbmalloc_proxy.so.2",
    ];
    for library in libraries {
        let (directory, name) = library.rsplit_once('/').unwrap();
        let mut census = command(&[&program("census-glibc"), "full-of-pages", "64"]);
        census.env("LD_LIBRARY_PATH", directory).env("LD_PRELOAD", name);
        let heap = Heap::of(census);
        assert!(heap.tree.total("malloc") >= 64 * MIB, "{:#?}", heap.tree);
    }
}

#[test]
fn a_past_peak_and_holes_are_told_apart_and_a_trim_does_as_predicted() {
    let mut peak = Heap::shaped("glibc", "peak");
    let promised = peak.tree.finding("past_peak")["returnable_bytes"].as_u64().unwrap();
    assert_near(promised, peak.give_back(), 0.05);

    for allocator in ["glibc", "jemalloc"] {
        let mut holes = Heap::shaped(allocator, "holes");
        let finding = holes.tree.finding("holes").clone();
        assert!(
            finding["bytes"].as_u64() > Some(40 * MIB)
                && finding["remedy"].to_string().contains("give back only")
        );
        assert!(
            holes.give_back().abs_diff(finding["returnable_bytes"].as_u64().unwrap()) < MIB / 2
        );
    }
}

#[test]
fn fewer_arenas_keep_less_as_the_remedy_says() {
    let mut many = Heap::shaped("glibc", "arenas");
    let finding = many.tree.finding("arenas").clone();
    assert!(finding["count"] == 9 && finding["remedy"].to_string().contains("MALLOC_ARENA_MAX=2"));
    many.assert_prediction();
    let mut census = command(&[&program("census-glibc"), "arenas", "64"]);
    census.env("MALLOC_ARENA_MAX", "2");
    assert!(
        Heap::of(census).tree.part("malloc_free").bytes < finding["bytes"].as_u64().unwrap() / 3
    );
}

#[test]
fn a_damaged_heap_is_partly_unknown_and_an_arena_that_fails_its_checks_wholly() {
    let spoiled = Heap::shaped("glibc", "spoiled");
    let [[in_use, _], [told, _]] = spoiled.sizes();
    assert_near(in_use, told, 0.02);
    assert!((1..MIB).contains(&spoiled.tree.part("malloc").total("unexplained")));

    let scattered = Heap::shaped("glibc", "scattered").tree;
    assert!(
        scattered.notices.concat().contains("what glibc has in use is unknown"),
        "{scattered:#?}"
    );
    assert_eq!(scattered.total("malloc_in_use") + scattered.total("malloc_free"), 0);
}

#[test]
fn a_heap_that_grows_while_it_is_read_has_a_census() {
    let mut target = Running::start(command(&[&program("census-glibc"), "growing", "512"]));
    target.read_until("ready");
    for _ in 0..20 {
        let before = rollup(&target, "Anonymous");
        let tree = Tree::of_pid(&target.pid());
        let expected = before - MIB..=rollup(&target, "Anonymous");
        assert!(expected.contains(&tree.total("malloc_in_use")), "{expected:?} {tree:#?}");
    }
}

#[test]
fn anonymous_memory_with_no_known_owner_is_unexplained() {
    let tree = Heap::shaped("glibc", "own-mapping").tree;
    assert_near(tree.total("unexplained"), 64 * MIB, 0.01);
    assert_eq!(tree.findings[0]["kind"], "unexplained");
}

#[test]
fn the_text_has_the_tree_the_tables_and_the_remedy() {
    let heap = Heap::shaped("glibc", "arenas");
    let text = stdout_of(&mut memtrace(&["explain", "--full", "--pid", &heap.target.pid()]));
    for phrase in [
        "├─ malloc (glibc, 9 arenas)",
        "free, but resident",
        "thread stacks (9)",
        "ARENA",
        "SIZE",
        "This is not a leak",
    ] {
        assert!(text.contains(phrase), "{phrase} is not in\n{text}");
    }
}
