// The gate's slow paths. They use no vector register and make no system call, and x29 is always a frame
// pointer while the allocator runs. They keep to the first version of the architecture, so their atomic
// operations are loops of exclusive loads and stores.
//
// The set and the filter are shared between threads. The argument for `.Ltidy` needs each change to them to
// be seen before that thread's later reads and writes. In Arm's memory model an exclusive store promises
// nothing of the kind, so every change is followed by `dmb ish`, which orders all accesses before it with
// all those after it. A block's own free needs no barrier: the program must order the free after the
// allocation anyway, and that orders it after the insertion too.

    .pushsection .rodata.memtrace_gate, "a"
    .balign 16
    .macro export name
    .globl memtrace_gate_\name
    .hidden memtrace_gate_\name
memtrace_gate_\name:
    .endm

// A place that reports to memtrace, and returns. memtrace probes the jump, which every kernel emulates.
    .macro probe name
    export probe_\name
.Lprobe_\name:
    b 9f
9:  nop
    ret
    .endm

// Points a register at the place that lies so many bytes from the start of the gate.
    .macro place register, offset
    adr \register, .Lstart
    add \register, \register, #((\offset) >> 12), lsl 12
    .if (\offset) & 0xfff
    add \register, \register, (\offset) & 0xfff
    .endif
    .endm

    .macro enter
    stp x29, x30, [sp, -16]!
    mov x29, sp
    .endm

    .macro leave
    mov sp, x29
    ldp x29, x30, [sp], 16
    .endm

// The frame of `allocate`, by the distance from x29. The six arguments lie at its bottom.
    .equ .Larguments, -112
    .equ .Lsize, -64
    .equ .Lflags, -56
    .equ .Lfunction, -48                    // Later the two words of the result lie here.
    .equ .Lsubstitute, -40
    .equ .Linterval, -32                    // This is -1 unless the call is sampled.
    .equ .Lold_fate, -24                    // This says what became of a sampled old block.
    .equ .Lnew_block, -16

// Goes to `label` unless the function has this flag. Changes x9.
    .macro unless flag, label
    ldr x9, [x29, .Lflags]
    tst x9, \flag
    b.eq \label
    .endm

    export start
.Lstart:

// A call that has used up its countdown, or that resizes what may be a sampled block.
//   x9: the countdown, or 0 if it has not run out     x10: the size     x11: the function's flags
//   x17: the function, past the gate                  x12, if it throws: its substitute
    export allocate
    enter
    stp x0, x1, [sp, .Larguments]!
    stp x2, x3, [sp, 16]
    stp x4, x5, [sp, 32]
    stp x10, x11, [x29, .Lsize]
    stp x17, x12, [x29, .Lfunction]
    mov x10, -1
    stp x10, xzr, [x29, .Linterval]
    str xzr, [x29, .Lnew_block]

    cbz x9, .Lold_block
    bl .Lrewind
    ldr x1, [x29, 8]
    bl .Lis_allocator_code                  // If so, the outer call has had its chance.
    cbnz x9, .Lold_block
    str x0, [x29, .Linterval]
    bl .Lspend_credit

.Lold_block:
    unless {RESIZES}, .Lcall
    bl .Lload_old_block
    bl .Lremove
    cbz x9, .Lcall
    mov x9, {RELEASED}
    str x9, [x29, .Lold_fate]
    bl .Lprobe_take

.Lcall:
    bl .Lrestore_arguments
    unless {THROWS}, .Lcall_x17
    // No exception can pass through here, so `new` is served by `malloc` or `memalign`. If that
    // fails, the real one gets the call with no trace of us on the stack.
    ldr x9, [x29, .Linterval]
    tbnz x9, 63, .Lstep_aside
    unless {SWAPS}, 1f
    ldp x1, x0, [x29, .Larguments]
1:  ldr x16, [x29, .Lsubstitute]
    blr x16
    cbnz x0, .Lreturned
    bl .Lrestore_arguments
.Lstep_aside:
    leave
    br x17
.Lcall_x17:
    blr x17

.Lreturned:
    stp x0, x1, [x29, .Lfunction]
    ldr x1, [x29, .Larguments]
    unless {STORES}, 1f
    cbnz w0, .Lfailed
    ldr x0, [x1]
1:  unless {IN_PLACE}, 2f
    ldr x2, [x29, .Lsize]
    cmp x0, x2
    b.lo .Lfailed
    ldr x3, [x29, .Larguments + 16]         // The size is what it gave, up to size + extra.
    add x2, x2, x3
    cmp x2, x0
    csel x2, x0, x2, hi
    str x2, [x29, .Lsize]
    mov x0, x1
2:  cbz x0, .Lfailed
    ldr x9, [x29, .Linterval]
    tbnz x9, 63, .Lreport
    str x0, [x29, .Lnew_block]
    bl .Linsert
    b .Lreport

.Lfailed:                                   // Unless it was resized to nothing, the old block lives.
    ldr x9, [x29, .Lsize]
    cbz x9, .Lreport
    ldr x9, [x29, .Lold_fate]
    cbz x9, .Lreport
    mov x9, {KEPT}
    str x9, [x29, .Lold_fate]
    bl .Lload_old_block
    bl .Linsert

.Lreport:
    ldp x0, x1, [x29, .Lfunction]
    ldr x2, [x29, .Lnew_block]
    ldr x3, [x29, .Lsize]
    ldp x6, x4, [x29, .Linterval]
    mov x5, 0
    unless {IN_HEAP}, 1f
    ldr x5, [x29, .Larguments]
1:  leave
    orr x9, x2, x4
    cbz x9, 1f
    probe sample
1:  ret

.Lload_old_block:
    ldr x0, [x29, .Larguments]
    unless {IN_HEAP}, 1f
    ldr x0, [x29, .Larguments + 8]
1:  ret

.Lrestore_arguments:
    ldp x0, x1, [x29, .Larguments]
    ldp x2, x3, [x29, .Larguments + 16]
    ldp x4, x5, [x29, .Larguments + 32]
    ldr x17, [x29, .Lfunction]
    ret

    probe take
    probe free
    probe heap

// Reports a call on the private heap in x0, whose role is in x9, and goes on at x17.
    export on_heap
    enter
    bl .Lprobe_heap
    leave
    br x17

// Calls x17, a function that may jump to another gated one. That one then sees us as its caller.
    export wrap
    enter
    blr x17
    leave
    ret

// A free of x13, which has passed the filter. Keeps every argument, and goes on at x17.
    export free
    enter
    stp x0, x13, [sp, -32]!
    place x12, {ADOPTED_COUNT}
    ldr x9, [x12]
    cbz x9, 1f
    bl .Ladopt
1:  ldr x0, [sp, 8]
    bl .Lremove
    cbz x9, 2f
    bl .Lprobe_free
2:  ldr x0, [sp]
    leave
    br x17

// The routines from here to `.Lneeds_bit` change only x9 to x16, and this one also x0.
//
// Adds the listed blocks to the set, and from then on reports only the frees of blocks in the set.
// The filter's other bits are cleared one by one, by the frees that find them set. The work goes to whichever
// thread takes the count at x12 first.
//
// memtrace writes the list and then the count, in two system calls. Each takes and releases the lock of the
// address space, and on arm64 a release is ordered before a later acquire. So the list is there to be read.
.Ladopt:
    ldxr x16, [x12]
    stxr w15, xzr, [x12]
    cbnz w15, .Ladopt
    dmb ish
    cbz x16, 3f
    str x30, [sp, -16]!
1:  subs x16, x16, 1
    b.eq 2f
    place x0, ({ADOPTED}-8)
    ldr x0, [x0, x16, lsl 3]
    bl .Linsert
    b 1b
2:  place x12, {IS_ADOPTING}
    str xzr, [x12]
    ldr x30, [sp], 16
3:  ret

// Changes w15.
    .macro hash to, from
    mov w15, {FILTER_FACTOR}
    mul \to, \from, w15
    lsr \to, \to, 32 - {FILTER_BITS}
    .endm

// Points x11 at the bucket for the hash in x10.
    .macro bucket
    place x11, {SET}
    and x12, x10, (1 << {BUCKET_BITS}) - 1
    add x11, x11, x12, lsl 6
    .endm

// Points x12 at the word of a bitmap that has the bit for the hash in x10, and puts that bit in x13.
    .macro bit bitmap
    place x12, \bitmap
    lsr x13, x10, 6
    add x12, x12, x13, lsl 3
    mov x13, 1
    lsl x13, x13, x10
    .endm

// Makes x9 nonzero if the bitmap has that bit.
    .macro test_bit bitmap
    bit \bitmap
    ldr x9, [x12]
    and x9, x9, x13
    .endm

// The operation is `orr` to set that bit, or `bic` to clear it.
    .macro change_bit operation, bitmap
    bit \bitmap
8:  ldxr x14, [x12]
    \operation x14, x14, x13
    stxr w15, x14, [x12]
    cbnz w15, 8b
    dmb ish
    .endm

// Adds x0 to the set. If its bucket is full, every free with that hash goes to the probe from then on:
// slower, but nothing is missed.
.Linsert:
    hash w10, w0
    bucket
1:  ldxr x14, [x11]
    cbnz x14, 2f
    stxr w15, x0, [x11]
    cbnz w15, 1b
    dmb ish
    b .Lset_filter
2:  add x11, x11, 8
    tst x11, 63
    b.ne 1b
    change_bit orr, {OVERFLOWED}
.Lset_filter:
    change_bit orr, {FILTER}
    ret

// Takes x0 out of the set, and makes x9 nonzero if it was, or may have been, a sampled block.
//
// The flag of an adoption is read before the set, and with acquire. Once it is 0, the set has those blocks.
.Lremove:
    str x30, [sp, -16]!
    place x12, {IS_ADOPTING}
    ldar x16, [x12]
    hash w10, w0
    bucket
    cbz x0, 3f
1:  ldr x14, [x11]
    cmp x14, x0
    b.eq 2f
    add x11, x11, 8
    tst x11, 63
    b.ne 1b
    b 3f
2:  str xzr, [x11]                          // A block has one owner, so nobody else is freeing it.
    str x0, [sp, 8]
    b 4f
3:  test_bit {OVERFLOWED}
    orr x9, x9, x16
    str x9, [sp, 8]
4:  cbnz x16, 5f

// Clears the filter's bit for the hash in x10, unless a block needs it.
//
// Another thread may add a block with that very hash between the look and the clearing, so there is a second
// look. That block's free could be missed only if this thread were then preempted before it had set the bit again.
.Ltidy:
    bl .Lneeds_bit
    cbnz x9, 5f
    change_bit bic, {FILTER}
    bl .Lneeds_bit
    cbz x9, 5f
    bl .Lset_filter
5:  ldp x30, x9, [sp], 16
    ret

// Makes x9 nonzero if a sampled block has, or may have, the hash in x10.
.Lneeds_bit:
    test_bit {OVERFLOWED}
    cbnz x9, 3f
    bucket
1:  ldr x9, [x11], 8
    cbz x9, 2f
    hash w14, w9
    cmp w14, w10
    b.eq 3f
2:  tst x11, 63
    b.ne 1b
    mov x9, 0
3:  ret

// Makes x9 nonzero if the return address in x1 lies in the allocator or the gate. Keeps x0.
.Lis_allocator_code:
    place x10, {ALLOCATOR_CODE}
    ldr x9, [x10], 8
1:  ldp x11, x12, [x10], 16
    cmp x1, x11
    ccmp x1, x12, 2, hi
    b.lo 2f
    subs x9, x9, 1
    b.ne 1b
2:  ret

.Lspend_credit:
    place x12, {CREDIT}
1:  ldxr x9, [x12]
    subs x9, x9, 1
    stxr w15, x9, [x12]
    cbnz w15, 1b
    b.gt 2f
    ldr x9, [x12, {REFILL} - {CREDIT}]
    str x9, [x12]
    ldr x9, [x12, {INTERVAL} - {CREDIT}]
    add x9, x9, x9
    mov x10, {MIN_INTERVAL}
    cmp x9, x10
    csel x9, x10, x9, lo
    mov x10, {MAX_INTERVAL}
    cmp x9, x10
    csel x9, x10, x9, hi
    str x9, [x12, {INTERVAL} - {CREDIT}]
2:  ret

// Winds up the countdown at x9 again, and returns in x0 the interval at which it was last wound.
//
// The distance is exponential, and so has no memory: threads may share a countdown, and one may be
// reset, with no bias. Von Neumann's method draws it with comparisons alone: a uniform number is the
// fraction if the falling run that it starts is odd in length, and each failure adds one.
.Lrewind:
    mov x16, x30
    place x12, {INTERVAL}
    ldr x1, [x12]
    mov x2, 0
    cbz x1, 4f
    mov x2, 1
    sub x2, x2, x1
1:  add x2, x2, x1
    bl .Lrandom
    mov x3, x0
    mov x4, 0
2:  mov x5, x0
    mvn x4, x4
    bl .Lrandom
    cmp x0, x5
    b.lo 2b
    cbz x4, 1b
    umulh x3, x3, x1
    add x2, x2, x3
4:  ldr x0, [x9, 8]
    stp x2, x1, [x9]
    ret x16

// SplitMix64, into x0. Changes also x10 to x15.
.Lrandom:
    place x12, {RANDOM_STATE}
    ldr x10, 2f
1:  ldxr x0, [x12]
    add x11, x0, x10
    stxr w15, x11, [x12]
    cbnz w15, 1b
    eor x0, x0, x0, lsr 30
    ldr x10, 2f + 8
    mul x0, x0, x10
    eor x0, x0, x0, lsr 27
    ldr x10, 2f + 16
    mul x0, x0, x10
    eor x0, x0, x0, lsr 31
    ret
    .balign 8
2:  .quad 0x9e3779b97f4a7c15, 0xbf58476d1ce4e5b9, 0x94d049bb133111eb
    export end

