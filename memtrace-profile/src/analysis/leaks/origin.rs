//! Finds the user's own line in a stack: past the standard library, the runtime and the allocation wrappers.

use super::group::is_telling;
use crate::profile::Frame;
use crate::record::CodeKind;

/// The files of the C and C++ libraries, the allocators and the runtimes begin like this.
const RUNTIME_FILES: [&str; 21] = [
    "libc.",
    "libc-",
    "ld-",
    "libpthread",
    "libstdc++",
    "libc++",
    "libgcc",
    "libjemalloc",
    "libtcmalloc",
    "libmimalloc",
    "libjvm.",
    "libjava.",
    "libjli.",
    "libzip.",
    "libnio.",
    "libnet.",
    "libpython",
    "python3",
    "python2",
    "libnode.",
    "[",
];
const RUNTIME_PROGRAMS: [&str; 3] = ["java", "node", "python"];
/// A source file with one of these in its path came with the compiler, or from a package registry.
const FOREIGN_SOURCES: [&str; 6] =
    ["/usr/include/", "/usr/lib/", "/include/c++/", "/rustc/", "/rust/deps/", "/.cargo/"];
/// These packages, and these functions of a libc that is linked in, allocate for whoever calls them.
const WRAPPERS: [&str; 14] = [
    "javax.",
    "com.sun.",
    "io.netty.buffer.",
    "io.netty.util.",
    "google::protobuf::",
    "absl::",
    "boost::",
    "pthread_",
    "mmap",
    "mremap",
    "_dl_",
    "_IO_",
    "ngx_memalign",
    "apr_",
];

fn is_users(frame: &Frame) -> bool {
    let (name, library) = (frame.name(), &*frame.library);
    let is_runtime = RUNTIME_FILES.iter().any(|start| library.starts_with(start))
        || RUNTIME_PROGRAMS.contains(&library);
    // A library with a version in its name is the distribution's, unless someone kept its line numbers.
    let is_packaged = library.contains(".so.") && frame.line.is_none();
    let is_foreign =
        frame.file.as_ref().is_some_and(|file| FOREIGN_SOURCES.iter().any(|it| file.contains(it)));
    // A Rust method of a trait has a name that begins with `<`, whoever wrote it.
    let is_own_method = name.starts_with('<') && frame.file.is_some();
    let is_named_well = name == "main"
        || is_own_method
        || is_telling(&name) && !WRAPPERS.iter().any(|it| name.starts_with(it));
    match frame.kind {
        CodeKind::Native => is_named_well && !is_runtime && !is_packaged && !is_foreign,
        // A JVM's own stubs have no class in their names.
        CodeKind::Java => is_named_well && name.contains('.'),
        CodeKind::Jit => is_named_well,
        CodeKind::Kernel => false,
    }
}

/// `frames` are outermost first.
pub(super) fn of(frames: &[Frame]) -> Option<&Frame> {
    frames.iter().rfind(|frame| is_users(frame))
}

pub(super) fn is_same_line(one: &Frame, other: &Frame) -> bool {
    (&one.function, &one.file, one.line, &one.library)
        == (&other.function, &other.file, other.line, &other.library)
        && (one.line.is_some() || one.offset == other.offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each frame is a library, a function and perhaps a file, with spaces between them.
    fn origin(stack: &[&str]) -> Option<String> {
        let frame = |text: &&str| {
            let words: Vec<String> = text.split(' ').map(str::to_owned).collect();
            Frame {
                kind: if words[0].is_empty() { CodeKind::Java } else { CodeKind::Native },
                function: Some(words[1].clone()),
                file: words.get(2).cloned(),
                line: words.get(2).map(|_| 1),
                library: words[0].clone(),
                ..Frame::default()
            }
        };
        of(&stack.iter().map(frame).collect::<Vec<_>>())?.function.clone()
    }

    #[test]
    fn the_origin_is_the_innermost_frame_of_the_users_own_program() {
        for (stack, expected) in [
            (&["app main", "app remember", "app xmalloc"][..], Some("remember")),
            (&["app main", "libc.so.6 asprintf ./asprintf.c"], Some("main")),
            (&["app pack", "libz.so.1.2.13 deflateInit2_"], Some("pack")),
            (&["app main", "plugin.so on_event", "libstdc++.so.6 grow"], Some("on_event")),
            (&["app log src/main.rs", "app push /rustc/abc/library/vec.rs"], Some("log")),
            (
                &[
                    " Svc.handle",
                    " java.util.zip.Deflater.init",
                    "libzip.so Java_java_util_zip_Deflater_init",
                ],
                Some("Svc.handle"),
            ),
            (&["libc.so.6 start_thread", "libjvm.so Compile::Compile"], None),
            (&["python3.11 _PyEval_EvalFrameDefault"], None),
        ] {
            assert_eq!(origin(stack).as_deref(), expected, "{stack:?}");
        }
    }
}
