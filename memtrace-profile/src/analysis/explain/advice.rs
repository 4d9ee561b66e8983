//! What to say about one part of a survey, and what to do about it. `explain` asks because the part is
//! large, and `leaks` because it grows.

use super::finding::{Cause, Finding};
use super::free_memory;
use super::place::Place;
use crate::survey::{Kind, Part, Subject};
use crate::units::{bytes, counted};

pub(in crate::analysis) fn on(place: &Place<'_>) -> Finding {
    let (part, owner, pid) = (place.part, place.owner(), place.typed_pid());
    let size = bytes(part.held_bytes());
    let held = |text, remedy| place.finding(Cause::Held, text, remedy);
    match part.kind {
        Kind::MallocFree => free_memory::advise(place),
        Kind::MallocInUse => {
            let can_be_listed = place.heap.is_some_and(|heap| ["malloc (glibc)", "malloc (jemalloc)"].contains(&&*heap.name));
            let scan = format!(" `sudo memtrace heap --pid {pid} --holders` shows what it is, and who holds it.");
            held(in_use(place), place.tracing_remedy() + if can_be_listed { &scan } else { "" })
        }
        Kind::Malloc => {
            let traced = part.traced_bytes.map(|it| format!(" The trace has seen {} allocated and not freed.", bytes(it)));
            let text = format!("{owner} has {size} in {}, in use or free.{}", part.name, traced.unwrap_or_default());
            held(text, place.tracing_remedy())
        }
        Kind::JavaHeap => held(
            format!("The Java heap of {owner} takes {size}. A JVM may fill all that -Xmx allows, with or without a leak."),
            format!(
                "See how much is live with `jcmd {pid} GC.class_histogram`. If that is much less, lower -Xmx. \
                 If it keeps rising, take a heap dump."
            ),
        ),
        Kind::PythonArenas => held(
            format!("Python's objects of up to 512 bytes take {size} in {owner}."),
            format!(
                "Look for a list, dict or cache that only grows. A trace with --gate names the line: run \
                 `memtraced --pid {pid} --gate`, and then `memtrace leaks`. An arena goes back to the kernel \
                 only when all of its objects have died."
            ),
        ),
        Kind::GoHeap => go_heap(place),
        Kind::ThreadStacks => threads(place),
        Kind::Mapped if part.name == Part::GO_TABLES => held(
            format!("{owner} has {size} in {}.", part.name),
            "These grow with the largest size that the Go heap has had, and with the number of goroutines.".to_owned(),
        ),
        Kind::Mapped => {
            let largest = part.parts.first().map(|it| format!(", of which {} in {}", bytes(it.held_bytes()), it.name));
            let remedy = match place.process_has(Kind::JavaHeap) && part.name != Part::TRACED_MAPPINGS {
                true => format!(
                    "Class metadata grows while class loaders leak: see `jcmd {pid} VM.classloader_stats`. The \
                     collector's tables grow with -Xmx, and the code cache up to -XX:ReservedCodeCacheSize."
                ),
                false => "`memtrace top --metric mapped_space` shows who has mapped memory while it was traced.".to_owned(),
            };
            held(format!("{owner} has {size} in {}{}.", part.name, largest.unwrap_or_default()), remedy)
        }
        Kind::Files => {
            let largest = part.parts.iter().max_by_key(|it| it.held_bytes()).map_or("its files", |it| &it.name);
            held(
                format!("{owner} has written to {size} of variables and private copies of files, most in {largest}."),
                "Look for a large global array, or a private mapping of a file that is written to.".to_owned(),
            )
        }
        Kind::SharedMemory => shared_file(place, part.parts.iter().max_by_key(|it| it.held_bytes()).unwrap_or(part)),
        Kind::PageCache if part.reclaimable_bytes == 0 => place.finding(
            Cause::Held,
            format!("{size} of files is locked into the memory of {owner}, so the kernel cannot reclaim it."),
            "Look for files on a ramfs, and for a program that calls `mlock` or `mlockall`.".to_owned(),
        ),
        Kind::Process if part.pid.is_none() => place.finding(
            Cause::Unknown,
            format!("Processes hold {size} in {}.", place.subject.name),
            format!("To look into them, run `sudo memtrace explain --cgroup {}`.", place.subject.cgroup.as_deref().unwrap_or("PATH")),
        ),
        Kind::Process => place.finding(
            Cause::Unknown,
            format!("{owner} holds {size} of anonymous memory. It was not traced, so only that total is known."),
            "While it runs, `sudo memtrace explain --pid PID` looks into it. To have its history, trace it.".to_owned(),
        ),
        Kind::PageCache => Finding {
            returnable_bytes: Some(part.bytes),
            ..place.finding(
                Cause::Cache,
                format!(
                    "This is not a leak: {} of {owner} is page cache, which the kernel reclaims before it kills anything.",
                    bytes(part.bytes)
                ),
                "Nothing needs doing. Alert on the memory that cannot be reclaimed. To drop the cache anyway, \
                 write its size to the cgroup's memory.reclaim, or under cgroups v1 write 0 to memory.force_empty."
                    .to_owned(),
            )
        },
        Kind::Sockets => place.finding(
            Cause::Kernel,
            format!("The buffers of sockets take {size} in {owner}."),
            "Look with `ss -tuanm` for connections whose data nobody reads, or that are never closed.".to_owned(),
        ),
        Kind::Kernel => {
            let largest = part.parts.iter().max_by_key(|it| it.held_bytes()).unwrap_or(part);
            place.finding(
                Cause::Kernel,
                format!("The kernel holds {size} for {owner}: {} for {}.", bytes(largest.held_bytes()), largest.name),
                "Count the open files, pipes, threads and mappings of its processes. `slabtop` shows which of \
                 the kernel's objects are many; it can reclaim those named dentry and inode."
                    .to_owned(),
            )
        }
        Kind::Unexplained | Kind::Cgroup => {
            let text = match (place.heap, place.process) {
                (Some(heap), _) => format!("{size} of {} in {owner} is {}.", heap.name, part.name),
                (None, Some(_)) if part.name == Part::ADDED => format!("{owner} has added {size} since its last survey."),
                (None, Some(_)) if part.name == Part::UNSURVEYED => format!("{owner} has {size} of anonymous memory."),
                (None, Some(_)) => format!(
                    "{size} of {owner} is anonymous memory with no known owner. The program, or a runtime \
                     or an allocator that memtrace cannot read, has mapped it."
                ),
                (None, None) => format!("{size} is charged to {owner}, and none of its processes accounts for that."),
            };
            let remedy = match place.process {
                Some(_) => place.tracing_remedy(),
                None => "It may belong to processes that have left the cgroup, or that are outside memtrace's \
                    PID namespace. Look again from the host."
                    .to_owned(),
            };
            place.finding(Cause::Unknown, text, remedy)
        }
    }
}

fn go_heap(place: &Place<'_>) -> Finding {
    let (part, owner, pid) = (place.part, place.owner(), place.typed_pid());
    let share = |name: &str| {
        bytes(part.parts.iter().find(|it| it.name == name).map_or(0, Part::held_bytes))
    };
    let text = format!(
        "The Go heap of {owner} takes {}: {} is in use or is garbage, and {} is idle.",
        bytes(part.held_bytes()),
        share(Part::GO_IN_USE),
        share(Part::GO_IDLE)
    );
    let remedy = format!(
        "To see who holds it, run `memtraced --pid {pid} --go-heap-profile`, and then `memtrace top`. Go lets \
         its heap grow to twice what is live, and gives idle memory back slowly. GOMEMLIMIT bounds both."
    );
    place.finding(Cause::Held, text, remedy)
}

fn in_use(place: &Place<'_>) -> String {
    let mut text = format!(
        "{} holds {} that it has allocated and not freed.",
        place.owner(),
        bytes(place.part.held_bytes())
    );
    let Some(heap) = place.heap else { return text };
    if let Some(row) = heap.sizes.iter().max_by_key(|row| row.in_use_bytes) {
        text += &format!(
            " The largest share is in blocks of {}: {} in {}.",
            row.name,
            bytes(row.in_use_bytes),
            counted(row.blocks, "block")
        );
    }
    if let Some(pool) = heap.pools.first() {
        text += &format!(" Its largest pool is {}, with {}.", pool.name, bytes(pool.in_use_bytes));
    }
    text
}

fn threads(place: &Place<'_>) -> Finding {
    let count = place.part.count.unwrap_or(0);
    let remedy = match place.process_has(Kind::JavaHeap) {
        true => format!("See what they are with `jcmd {} Thread.print`, and shut down each executor that is no longer needed.", place.typed_pid()),
        false => "Join or detach each thread, since one that has ended keeps its stack until then. Put a bound on thread pools.".to_owned(),
    };
    let text = format!(
        "{} has the stacks of {}, which take {}.",
        place.owner(),
        counted(count, "thread"),
        bytes(place.part.held_bytes())
    );
    Finding { count: Some(count), ..place.finding(Cause::Threads, text, remedy) }
}

/// `file` is the part of the shared memory that matters most.
pub(in crate::analysis) fn shared_file(place: &Place<'_>, file: &Part) -> Finding {
    let (name, size) = (&file.name, bytes(file.held_bytes()));
    let is_named = name.starts_with('/') && !name.ends_with(" (deleted)");
    let is_open = name.starts_with("memfd:") || name.ends_with(" (deleted)");
    let what = match file.count {
        Some(count) if is_named || is_open => format!("{count} files, {name}, take {size}"),
        _ if is_named || is_open => format!("The file {name} takes {size}"),
        _ => format!("Shared memory takes {size} ({name})"),
    };
    let remedy = match (is_named, is_open) {
        (true, _) => format!(
            "Delete or truncate {name} to get {size} back; a deleted file stays for as long as it is open. To keep \
             it down, write to a disk, or give the tmpfs a size (in Kubernetes, the emptyDir's sizeLimit)."
        ),
        (_, true) => format!(
            "It has no name on any file system, so it goes only when the program closes and unmaps it. While that \
             runs, `ls -l /proc/{}/fd/* | grep deleted` finds its descriptor, and `truncate -s 0` on that path gives \
             {size} back and destroys the contents.",
            place.pid().map_or("[0-9]*".to_owned(), |pid| pid.to_string())
        ),
        _ => "Lower the setting that sizes it, such as a database's shared buffers. `ipcs -m` lists the System V \
            segments, and `df -t tmpfs` the file systems."
            .to_owned(),
    };
    let text = format!(
        "{what} in {}. That is memory and not disk, so the kernel cannot drop it.",
        place.owner()
    );
    Finding {
        name: name.clone(),
        returnable_bytes: (is_named || is_open).then_some(file.held_bytes()),
        ..place.finding(Cause::SharedFile, text, remedy)
    }
}

fn apart(cause: Cause, name: &str, size: u64, text: String, remedy: String) -> Finding {
    let (kind, name) = (Kind::Process, name.to_owned());
    Finding {
        kind,
        cause,
        name,
        owner: String::new(),
        pid: None,
        bytes: size,
        bytes_per_second: None,
        returnable_bytes: None,
        count: None,
        text,
        remedy,
    }
}

pub(in crate::analysis) fn on_workers(name: &str, count: u64, size: u64) -> Finding {
    let each = size / count.max(1);
    let text = format!(
        "{count} processes named {name} take {} together, and about {} each.",
        bytes(size),
        bytes(each)
    );
    let remedy = format!(
        "Run fewer workers, or end those that are idle. Half as many would give back about {}.",
        bytes(each * (count / 2))
    );
    Finding {
        count: Some(count),
        returnable_bytes: Some(each * (count / 2)),
        ..apart(Cause::Workers, name, size, text, remedy)
    }
}

/// About the processes of one name in a cgroup, none of which is traced.
pub(in crate::analysis) fn on_untraced(name: &str, cgroup: &Subject, growth: u64) -> Finding {
    let text = format!("{name} is in {}, and is not traced.", cgroup.name);
    let remedy =
        "Look at it with `memtrace explain --pid`, and trace it with `memtrace start --pid`.";
    apart(Cause::Unknown, name, growth, text, remedy.to_owned())
}

pub(super) fn on_swap(root: &Part) -> Finding {
    let text = format!(
        "Another {} of {} is in swap, and is no part of the sum.",
        bytes(root.swapped_bytes),
        root.name
    );
    let remedy = "Count it when you choose a limit. Memory that has leaked is never touched, so it goes to swap first.";
    Finding {
        kind: root.kind,
        pid: root.pid,
        ..apart(Cause::Swap, &root.name, root.swapped_bytes, text, remedy.to_owned())
    }
}
