# The programs that the tests trace. All are built as a distribution would: optimized, and without
# frame pointers.
#
# Make splits file names at spaces, so no name here may hold the path of the checkout. `cargo xtask test`
# runs make in the directory of the results, where `source` is a link to this directory. It sets
# RUST_TARGET to the directory in which cargo is to build.

VPATH = source

ARCH := $(shell uname -m)
PYTHON = 3.11
MUSL_CC = musl-gcc
OBJCOPY = $(ARCH)-linux-gnu-objcopy
STRIP = $(ARCH)-linux-gnu-strip

# For the other processor, `root` is a link to a directory with Debian's packages, and GCC is the version
# of the compiler that those belong to.
ifneq ($(ARCH),$(shell uname -m))
ROOT = root
RUST_SUBDIRECTORY = $(ARCH)-unknown-linux-gnu/
FROM_ROOT = --sysroot=root -B$(LIBRARIES) -Broot/usr/lib/gcc/$(ARCH)-linux-gnu/$(GCC) -Wl,-rpath-link=$(LIBRARIES)
CC = $(ARCH)-linux-gnu-gcc $(HARDENING) $(FROM_ROOT)
CXX = $(ARCH)-linux-gnu-g++ $(HARDENING) $(FROM_ROOT)
MUSL_CC = $(ARCH)-linux-gnu-gcc $(HARDENING) -specs=musl.specs
$(shell sed 's|/usr/|root/usr/|g' root/usr/lib/$(ARCH)-linux-musl/musl-gcc.specs > musl.specs)
endif

# On arm64, GCC's helpers for atomic operations call a function that only glibc has.
MUSL_CC += $(if $(filter aarch64,$(ARCH)),-mno-outline-atomics)

FLAGS = -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -pthread -fomit-frame-pointer -fno-builtin \
	-fno-optimize-sibling-calls
LIBRARIES = $(ROOT)/usr/lib/$(ARCH)-linux-gnu
JDK = /usr/lib/jvm/java-17-openjdk-$(shell dpkg --print-architecture)
NETTY = /usr/share/java/netty-buffer.jar:/usr/share/java/netty-common.jar
RUST = $(RUST_TARGET)/$(RUST_SUBDIRECTORY)release

# How to compile and link against each allocator.
glibc = -DGLIBC
glibc-static = -DGLIBC -static
glibc-static-pie = -DGLIBC -static-pie
musl-static = -static
jemalloc = -DJEMALLOC -ljemalloc
jemalloc-static = -DJEMALLOC $(LIBRARIES)/libjemalloc.a -lstdc++ -lm
jemalloc-prefixed = -DJEMALLOC -DPREFIX=je_ libjemalloc-prefixed.a -lm
tcmalloc = -ltcmalloc_minimal
tcmalloc-static = $(LIBRARIES)/libtcmalloc_minimal.a -lstdc++ -lm
tcmalloc-prefixed = -DPREFIX=tc_ -ltcmalloc_minimal
mimalloc = -DMIMALLOC -lmimalloc
mimalloc-static = -DMIMALLOC -DPREFIX=mi_ libmimalloc.a

CXX_ALLOCATORS = glibc glibc-static jemalloc jemalloc-static tcmalloc tcmalloc-static mimalloc
ALLOCATORS = $(CXX_ALLOCATORS) musl musl-static jemalloc-prefixed tcmalloc-prefixed mimalloc-static
PROGRAMS = $(ALLOCATORS:%=heap-%) $(ALLOCATORS:%=mappings-%) $(ALLOCATORS:%=volume-%) \
	$(CXX_ALLOCATORS:%=operators-%) stacks-glibc stacks-musl life-glibc spin-glibc \
	first-plugin.so second-plugin.so heap-stripped names-minidebug names-debuglink names-bare \
	storm-glibc storm-musl storm-jemalloc grow-glibc grow-glibc-static flood-glibc \
	overflow-glibc libraries-glibc neighbours-glibc small-copy.so large-copy.so \
	blocked-glibc surge-glibc surge-jemalloc fragile-glibc fragile-jemalloc-static \
	stall.so clock.so nonsense.so leaky workloads rust-system java/libleak.so
PROGRAMS += holder mapper swing batches denying fibers fibers-static wordy
PROGRAMS += mimalloc-api mimalloc-api-static hidden pool oldest preempted spike growing templates
PROGRAMS += swing python-shared keys-glibc keys-musl
PROGRAMS += dumping-jemalloc dumping-jemalloc-static dumping-tcmalloc
PROGRAMS += $(addprefix census-,glibc glibc-static any-glibc jemalloc jemalloc-static tcmalloc musl mimalloc)
PROGRAMS += $(addprefix lost-,glibc glibc-static-pie any-glibc jemalloc jemalloc-static mimalloc musl tcmalloc)
PROGRAMS += moving-glibc moving-jemalloc kinds kinds-stripped kinds-fixed
PROGRAMS += $(if $(filter x86_64,$(ARCH)),i386) registers
compiler = $(if $(findstring musl,$1),$(MUSL_CC),$(CC))

all: $(PROGRAMS)
.SECONDARY:

define on_each_allocator
$1-%: $1.c arch.h truth.h Makefile
	$$(call compiler,$$*) $(FLAGS) -o $$@ $$< $$($$*)
endef
$(foreach program,heap mappings volume life spin storm grow flood overflow libraries neighbours \
	blocked surge fragile census keys lost moving bulk,\
	$(eval $(call on_each_allocator,$(program))))

operators-%: operators.cpp truth.h Makefile
	$(CXX) $(FLAGS) -o $@ $< $($*)

stacks-%: stacks.c plugin.c truth.h Makefile
	$(call compiler,$*) $(FLAGS) -shared -fPIC -DNAME=in_library -o $@.so source/plugin.c
	$(call compiler,$*) $(FLAGS) -o $@ $< $@.so -Wl,-rpath,'$$ORIGIN'

%-plugin.so: plugin.c truth.h
	$(CC) $(FLAGS) -shared -fPIC -DNAME=in_$* -o $@ $<

# These have no build ID, so that each copy of one is a library of its own.
small-copy.so large-copy.so: plugin.c truth.h
	$(CC) $(FLAGS) -shared -fPIC -Wl,--build-id=none -DNAME=in_copy -o $@ $(filter-out %.h,$^)
large-copy.so: large-table.S

java/libleak.so: $(wildcard source/java/*) truth.h
	$(JDK)/bin/javac -nowarn -Xlint:-options -XDignore.symbol.file -source 8 -target 8 -cp $(NETTY) -d $(@D) source/java/*.java
	$(CC) $(FLAGS) -shared -fPIC -I$(JDK)/include -I$(JDK)/include/linux -o $@ source/java/leak.c

workloads: workloads.c truth.h
	$(CC) $(FLAGS) -o $@ $< -lm

holder mapper batches denying preempted registers spike mimalloc-api: %: %.c truth.h
	$(CC) $(FLAGS) -o $@ $<

mimalloc-api-static: mimalloc-api.c truth.h rust-system
	$(CC) $(FLAGS) -o $@ $< -Wl,--whole-archive libmimalloc.a -Wl,--no-whole-archive

python-shared: python-shared.c
	$(CC) $(FLAGS) -o $@ $< -l:libpython$(PYTHON).so.1.0

oldest: oldest.c truth.h
	$(CC) $(FLAGS) -nostartfiles -o $@ $<

census-any-glibc lost-any-glibc: %-any-glibc: %.c truth.h
	$(CC) $(FLAGS) -DGLIBC -DANY_GLIBC -nostartfiles -o $@ $< -Wl,--no-as-needed -l:libpthread.so.0

kinds: kinds.cpp truth.h
	$(CXX) $(FLAGS) -o $@ $< -lz
	$(OBJCOPY) --only-keep-debug $@ $@.debug

kinds-stripped: kinds
	$(OBJCOPY) --strip-all --add-gnu-debuglink=$<.debug $< $@

# A program at a fixed address has its vtables among its constants, and its heap at addresses that look like numbers.
kinds-fixed: kinds.cpp truth.h
	$(CXX) $(FLAGS) -no-pie -fno-pie -s -o $@ $< -lz

growing: growing.cpp truth.h
	$(CXX) $(FLAGS) -g -I$(ROOT)/usr/include/apr-1.0 -o $@ $< -lapr-1 -lprotobuf-lite

# Only the full build of tcmalloc has the heap profiler.
dumping-%: dumping.cpp truth.h
	$(CXX) $(FLAGS) -g -o $@ $< $(subst _minimal,,$($*))

pool: pool.cpp truth.h
	$(CXX) $(FLAGS) -o $@ $<

# One of jemalloc's functions gets a name that gives nothing away, and in a copy, one that does.
hidden: hidden.c truth.h libjemalloc-prefixed.a
	$(OBJCOPY) --redefine-sym je_mallocx=fetch libjemalloc-prefixed.a libhidden.a
	$(CC) $(FLAGS) -o $@ $< libhidden.a -lm
	$(OBJCOPY) --redefine-sym fetch=je_malloc_with_flags $@ $@-exported

%.so: %.c
	$(CC) $(FLAGS) -shared -fPIC -o $@ $<

i386: i386.s
	$(CC) -m32 -nostdlib -static -o $@ $<

leaky templates: %: %.cpp truth.h
	$(CXX) $(FLAGS) -g -o $@ $<

fibers fibers-static: fibers.c truth.h
	$(CC) $(FLAGS) $(if $(findstring static,$@),-static) -o $@ $< -lboost_context

wordy: wordy.c truth.h
	$(CC) $(FLAGS) -O0 -o $@ $<

heap-stripped: heap-glibc-static
	$(OBJCOPY) --only-keep-debug $< $@.debug
	$(STRIP) -o $@ $<

# The same program with its names in each place that they can be.
names: names.cpp truth.h
	$(CXX) $(FLAGS) -g -o $@ $<
	$(OBJCOPY) --only-keep-debug --compress-debug-sections $@ $@.debug

names-bare: names
	$(STRIP) -o $@ $<

names-debuglink: names
	$(OBJCOPY) --strip-all --remove-section .note.gnu.build-id --add-gnu-debuglink=$<.debug $< $@

names-minidebug: names
	$(OBJCOPY) --strip-debug $<.debug $@.symbols && xz --force $@.symbols
	$(OBJCOPY) --strip-all --add-section .gnu_debugdata=$@.symbols.xz $< $@

# Compiling Go in an emulated guest would take minutes, so `cargo xtask test` has this built for one.
go-plain: go/plain.go
	CGO_ENABLED=1 CC=$(ARCH)-linux-gnu-gcc GOTOOLCHAIN=local "$$GO" build -ldflags='-s -w' -o $@ $<

# Debian has no jemalloc with a prefix, so its own is given one.
libjemalloc-prefixed.a:
	$(OBJCOPY) $(foreach name,malloc calloc realloc free memalign posix_memalign aligned_alloc valloc \
		mallocx rallocx xallocx dallocx sdallocx,--redefine-sym $(name)=je_$(name)) \
		$(LIBRARIES)/libjemalloc.a $@
$(filter %-jemalloc-prefixed,$(PROGRAMS)): libjemalloc-prefixed.a

# Nor has it a static mimalloc, but the Rust crate builds one.
rust-system: $(wildcard $(addprefix source/rust/,Cargo.* src/*.rs src/bin/*.rs))
	env -u MAKEFLAGS -u MFLAGS $(if $(filter aarch64,$(ARCH)),JEMALLOC_SYS_WITH_LG_PAGE=16) cargo build --quiet --locked --release --manifest-path source/rust/Cargo.toml --target-dir $(RUST_TARGET)
	cp $$(ls -t $(RUST)/build/libmimalloc-sys/*/out/libmimalloc.a | head -n 1) .
	cp $(RUST)/rust-jemalloc $(RUST)/rust-mimalloc $(RUST)/rust-system .
$(filter %-mimalloc-static,$(PROGRAMS)): rust-system
