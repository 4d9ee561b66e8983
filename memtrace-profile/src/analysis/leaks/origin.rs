//! Finds the user's own line in a stack: past the standard library, the runtime and the allocation wrappers.

use super::group::is_telling;
use crate::profile::{Frame, Profile};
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
const WRAPPERS: [&str; 16] = [
    "_cgo",
    "x_cgo",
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
/// A Python file with one of these in its path came with the interpreter, or was installed.
const FOREIGN_PYTHON: [&str; 4] =
    ["/lib/python3", "/lib64/python3", "/site-packages/", "/dist-packages/"];
const TYPED: [&str; 2] = ["<string>", "<stdin>"];
/// The packages of Go's standard library have one of these as the first part of their path.
const GO_LIBRARY: &str = "archive bufio bytes cmp compress container context crypto database debug embed encoding \
    errors expvar flag fmt go hash html image index internal io iter log maps math mime net os path plugin reflect \
    regexp runtime slices sort strconv strings sync syscall testing text time unicode unique vendor weak";
/// In a perf map, the names of V8's own code begin like this.
const V8_STUBS: [&str; 5] = ["Builtin:", "BytecodeHandler:", "Handler:", "RegExp", "Stub:"];

fn is_users_go(name: &str, file: &str) -> bool {
    // A path that begins with a domain, such as `go.etcd.io/etcd`, is never the standard library's.
    let path = name.split('[').next().unwrap_or_default();
    let (package, _) = path.split_once('/').or(path.split_once('.')).unwrap_or_default();
    // A module from elsewhere has its version in its path, and cgo writes a Go function for each C one.
    let is_foreign = ["@v", "/vendor/", "_cgo_gotypes"].iter().any(|it| file.contains(it));
    !is_foreign && !GO_LIBRARY.split(' ').any(|it| it == package)
}

pub(super) fn is_users_python(frame: &Frame) -> bool {
    let Some(file) = frame.file.as_ref().filter(|_| frame.kind == CodeKind::Python) else {
        return false;
    };
    // For each command of a package, pip writes a script that only calls the package.
    let is_launcher =
        frame.name() == "<module>" && file.contains("/bin/") && !file.ends_with(".py");
    !is_launcher && !file.starts_with('<') && !FOREIGN_PYTHON.iter().any(|it| file.contains(it))
}

fn is_users(frame: &Frame) -> bool {
    let (name, library) = (frame.name(), &*frame.library);
    let file = frame.file.as_deref().unwrap_or_default();
    let is_runtime = RUNTIME_FILES.iter().any(|start| library.starts_with(start))
        || RUNTIME_PROGRAMS.contains(&library);
    // A library with a version in its name is the distribution's, unless someone kept its line numbers.
    let is_packaged = library.contains(".so.") && frame.line.is_none();
    let is_foreign = FOREIGN_SOURCES.iter().any(|it| file.contains(it));
    // A Rust method of a trait has a name that begins with `<`, whoever wrote it.
    let is_own_method = name.starts_with('<') && frame.file.is_some();
    let is_named_well = name == "main"
        || is_own_method
        || is_telling(&name) && !WRAPPERS.iter().any(|it| name.starts_with(it));
    match frame.kind {
        CodeKind::Native if frame.is_go() => is_users_go(&name, file),
        CodeKind::Native => is_named_well && !is_runtime && !is_packaged && !is_foreign,
        // A JVM's own stubs have no class in their names.
        CodeKind::Java => is_named_well && name.contains('.'),
        CodeKind::Jit if frame.line.is_some() => {
            !file.starts_with("node:") && !file.contains("/node_modules/")
        }
        CodeKind::Jit => is_named_well && !V8_STUBS.iter().any(|it| name.starts_with(it)),
        CodeKind::Python => is_users_python(frame),
        CodeKind::Kernel => false,
    }
}

/// `frames` are outermost first.
pub(crate) fn of<'a>(frames: &[&'a Frame]) -> Option<&'a Frame> {
    let (host, called) = frames
        .split_at(frames.iter().position(|it| it.kind == CodeKind::Python).unwrap_or(frames.len()));
    // Nothing tells the user's own extension from that of a wheel, so below Python only its lines count.
    let mut python = called.iter().filter(|it| it.kind == CodeKind::Python);
    // Code without a file is the user's if it is the program itself, as with `python -c`.
    let program =
        called.first().filter(|it| it.file.as_deref().is_some_and(|file| TYPED.contains(&file)));
    let line =
        python.rfind(|it| is_users(it) || program.is_some_and(|program| program.file == it.file));
    // In a stripped Go program, the C that has no name is most often the stub that cgo has written.
    let has_go = host.iter().any(|it| it.is_go());
    line.or_else(|| host.iter().rfind(|it| is_users(it) && (it.function.is_some() || !has_go)))
        .copied()
}

/// Ends each stack at its origin, so that a table charges that line with what is allocated below it. A stack
/// without any frame of the user's own stays whole.
pub fn cut_at_origins(profile: &mut Profile) {
    let Profile { samples, frames, .. } = profile;
    for sample in samples {
        let stack: Vec<&Frame> =
            sample.frames.iter().filter_map(|&it| frames.get(it as usize)).collect();
        let depth =
            of(&stack).and_then(|origin| stack.iter().rposition(|&it| std::ptr::eq(it, origin)));
        sample.frames.truncate(depth.map_or(usize::MAX, |depth| depth + 1));
    }
}

/// The line by which the stacks of Python, Go and JavaScript are judged together. One such line reaches the
/// allocator in many ways, and each of those alone has too few samples.
pub(super) fn line_to_blame<'a>(frames: &[&'a Frame]) -> Option<&'a Frame> {
    let has_lines = |frame: &&Frame| {
        frame.line.is_some()
            && (frame.is_go() || matches!(frame.kind, CodeKind::Python | CodeKind::Jit))
    };
    let innermost = frames.iter().copied().rfind(has_lines)?;
    Some(of(frames).unwrap_or(innermost)).filter(has_lines)
}

pub(super) fn is_same_line(one: &Frame, other: &Frame) -> bool {
    // A comprehension or a lambda is a function of its own, on the line of another.
    (one.function == other.function || one.kind == CodeKind::Python)
        && (&one.file, one.line, &one.library) == (&other.file, other.line, &other.library)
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
                kind: match &*words[0] {
                    "" => CodeKind::Java,
                    "py" => CodeKind::Python,
                    "js" => CodeKind::Jit,
                    _ => CodeKind::Native,
                },
                function: Some(words[1].clone()),
                file: words.get(2).cloned(),
                line: words.get(2).map(|_| 1),
                library: words[0].clone(),
                ..Frame::default()
            }
        };
        let frames: Vec<Frame> = stack.iter().map(frame).collect();
        of(&Vec::from_iter(&frames))?.function.clone()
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
            (
                &["py allocate /srv/app.py", "py ones /v/site-packages/np.py", "np.so empty"],
                Some("allocate"),
            ),
            (
                &["py load app.py", "py __init__ <string>", "py loads /usr/lib/python3.11/json.py"],
                Some("load"),
            ),
            (&["py <module> <string>", "py keep <string>"], Some("keep")),
            (
                &[
                    "py <module> /v/bin/gunicorn",
                    "py run /v/site-packages/app.py",
                    "py __new__ <string>",
                ],
                None,
            ),
            (&["game spawn", "py loads /usr/lib/python3.11/json.py"], Some("spawn")),
            (
                &[
                    "svc svc/db.Get db.go",
                    "svc a.io/lru.Add a.io/lru@v1.0.0/lru.go",
                    "svc bytes.Clone b.go",
                ],
                Some("svc/db.Get"),
            ),
            (
                &[
                    "svc main.find m.go",
                    "svc main._Cfunc_CString _cgo_gotypes.go",
                    "svc runtime.asmcgocall a.s",
                ],
                Some("main.find"),
            ),
            (
                &["svc main.main m.go", "svc go.corp.com/db.Get db.go", "svc net/http.Get c.go"],
                Some("go.corp.com/db.Get"),
            ),
            (&["js keep /srv/app.js", "js from node:buffer", "js Builtin:Construct"], Some("keep")),
        ] {
            assert_eq!(origin(stack).as_deref(), expected, "{stack:?}");
        }
    }
}
