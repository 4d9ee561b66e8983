# The gate's slow paths. They use no vector register and make no system call, and rbp is always a
# frame pointer while the allocator runs. Being shared between threads, the set and the filter change
# only by atomic instructions.

# Only the stubs use the constants {HASH_FACTOR} and {COUNTDOWN_BITS}, but each that is passed in must be named.

    .pushsection .rodata.memtrace_gate, "a"
    .macro export name
    .globl memtrace_gate_\name
    .hidden memtrace_gate_\name
memtrace_gate_\name:
    .endm

# A place that reports to memtrace, and returns. memtrace probes one of its two instructions: the jump,
# which every kernel emulates, or the `nop` after it, which a new kernel turns into a system call.
    .macro probe name
    export probe_\name
    jmp 9f
9:  .byte 0x66, 0x2e, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0
    ret
    .endm

    export start
.Lstart:

# A call that has used up its countdown, or that resizes what may be a sampled block.
#   rax: the countdown, or 0 if it has not run out; in the low bits, the function's flags
#   r10: the size     r11: the function, past the gate     r9, if it throws: its substitute
    export allocate
    push rbp
    mov rbp, rsp
    push rdi                                # rbp - 8
    push rsi                                # rbp - 16
    push rdx                                # rbp - 24
    push rcx                                # rbp - 32, and later the result's second word
    push r8                                 # rbp - 40
    push r9                                 # rbp - 48
    push r10                                # rbp - 56: the size
    push r11                                # rbp - 64: the function, and later its result
    push rax                                # rbp - 72: the flags
    push -1                                 # rbp - 80: the interval, if the call is sampled
    push 0                                  # rbp - 88: what became of a sampled old block
    push 0                                  # rbp - 96: the new block

    and rax, -64
    jz .Lold_block
    mov rdi, rax
    call .Lrewind
    mov rdi, [rbp + 8]
    call .Lis_allocator_code                # If so, the outer call has had its chance.
    jc .Lold_block
    mov [rbp - 80], rax
    call .Lspend_credit

.Lold_block:
    test byte ptr [rbp - 72], {RESIZES}
    jz .Lcall
    call .Lload_old_block
    call .Lremove
    jnc .Lcall
    mov byte ptr [rbp - 88], {RELEASED}
    call memtrace_gate_probe_take

.Lcall:
    call .Lrestore_arguments
    test byte ptr [rbp - 72], {THROWS}
    jz .Lcall_r11
    # No exception can pass through here, so `new` is served by `malloc` or `memalign`. If that
    # fails, the real one gets the call with no trace of us on the stack.
    cmp qword ptr [rbp - 80], -1
    je .Lstep_aside
    test byte ptr [rbp - 72], {SWAPS}
    jz 1f
    xchg rdi, rsi
1:  call r9
    test rax, rax
    jnz .Lreturned
    call .Lrestore_arguments
.Lstep_aside:
    leave
    jmp r11
.Lcall_r11:
    call r11

.Lreturned:
    mov [rbp - 64], rax
    mov [rbp - 32], rdx
    mov rdi, rax
    test byte ptr [rbp - 72], {STORES}
    jz 1f
    xor edi, edi
    test eax, eax
    jnz 1f
    mov rdi, [rbp - 8]
    mov rdi, [rdi]
1:  test byte ptr [rbp - 72], {IN_PLACE}
    jz 2f
    xor edi, edi
    mov rcx, [rbp - 56]
    cmp rax, rcx
    jb 2f
    mov rdi, [rbp - 8]
    add rcx, [rbp - 24]                     # The size is what it gave, up to size + extra.
    cmp rcx, rax
    cmova rcx, rax
    mov [rbp - 56], rcx
2:  test rdi, rdi
    jz .Lfailed
    cmp qword ptr [rbp - 80], -1
    je .Lreport
    mov [rbp - 96], rdi
    call .Linsert
    jmp .Lreport

.Lfailed:                                   # Unless it was resized to nothing, the old block lives.
    cmp qword ptr [rbp - 56], 0
    je .Lreport
    cmp byte ptr [rbp - 88], 0
    je .Lreport
    mov byte ptr [rbp - 88], {KEPT}
    call .Lload_old_block
    call .Linsert

.Lreport:
    mov rax, [rbp - 64]
    mov rdi, [rbp - 96]
    mov rsi, [rbp - 56]
    mov rdx, [rbp - 32]
    mov rcx, [rbp - 88]
    mov r9, [rbp - 80]
    xor r8d, r8d
    test byte ptr [rbp - 72], {IN_HEAP}
    cmovnz r8, [rbp - 8]
    leave
    mov r10, rdi
    or r10, rcx
    jz 1f
    probe sample
1:  ret

.Lload_old_block:
    mov rdi, [rbp - 8]
    test byte ptr [rbp - 72], {IN_HEAP}
    cmovnz rdi, [rbp - 16]
    ret

.Lrestore_arguments:
    mov rdi, [rbp - 8]
    mov rsi, [rbp - 16]
    mov rdx, [rbp - 24]
    mov rcx, [rbp - 32]
    mov r8, [rbp - 40]
    mov r9, [rbp - 48]
    mov r11, [rbp - 64]
    ret

    probe take

# Reports a call on the private heap in rdi, whose role is in rax.
    probe heap

# Calls r11, a function that may jump to another gated one. That one then sees us as its caller.
    export wrap
    push rbp
    mov rbp, rsp
    call r11
    pop rbp
    ret

# A free of rdi, which has passed the filter. Keeps every argument.
    export free
    cmp qword ptr [rip + .Lstart + {ADOPTED_COUNT}], 0
    je 2f
    call .Ladopt
2:  call .Lremove
    jnc 1f
    probe free
1:  ret

# Adds the listed blocks to the set, and from then on reports only the frees of blocks in the set.
# The filter's other bits are cleared one by one, by the frees that find them set. The work goes to whichever
# thread takes the count first. Changes only rax, r10 and r11.
.Ladopt:
    push rdi
    push rcx
    xor ecx, ecx
    xchg rcx, [rip + .Lstart + {ADOPTED_COUNT}]
    jrcxz 4f
1:  dec rcx
    jz 2f
    lea rdi, [rip + .Lstart + {ADOPTED}]
    mov rdi, [rdi + 8 * rcx - 8]
    call .Linsert
    jmp 1b
2:  mov [rip + .Lstart + {IS_ADOPTING}], rcx
4:  pop rcx
    pop rdi
    ret

    .macro hash register
    imul \register, \register, {FILTER_FACTOR}
    shr \register, 32 - {FILTER_BITS}
    .endm

# Points r11 at the bucket for the hash in r10.
    .macro bucket
    mov eax, r10d
    and eax, (1 << {BUCKET_BITS}) - 1
    shl eax, 6
    lea r11, [rip + .Lstart + {SET}]
    add r11, rax
    .endm

# For the block at rdi, puts its hash in r10 and points r11 at its bucket.
    .macro locate
    mov r10d, edi
    hash r10d
    bucket
    .endm

# Adds rdi to the set. If its bucket is full, every free with that hash goes to the probe from then on:
# slower, but nothing is missed.
.Linsert:
    locate
1:  xor eax, eax
    lock cmpxchg [r11], rdi
    je 2f
    add r11, 8
    test r11b, 63
    jnz 1b
    lock bts [rip + .Lstart + {OVERFLOWED}], r10
2:  lock bts [rip + .Lstart + {FILTER}], r10
    ret

# Takes rdi out of the set, and sets the carry if it was, or may have been, a sampled block.
# Changes only rax, r10 and r11.
.Lremove:
    locate
    test rdi, rdi
    jz 3f
    cmp qword ptr [rip + .Lstart + {IS_ADOPTING}], 0
    je 1f
    call 1f
    stc
    ret
1:  cmp [r11], rdi
    je 2f
    add r11, 8
    test r11b, 63
    jnz 1b
3:  call .Ltidy
    bt [rip + .Lstart + {OVERFLOWED}], r10
    ret
2:  mov qword ptr [r11], 0                  # A block has one owner, so nobody else is freeing it.
    call .Ltidy
    stc
    ret

# Clears the filter's bit for the hash in r10, unless a block needs it. Changes only rax and r11.
#
# Another thread may add a block with that very hash between the look and the clearing, so there is a second
# look. That block's free could be missed only if this thread were then preempted before it had set the bit again.
.Ltidy:
    cmp qword ptr [rip + .Lstart + {IS_ADOPTING}], 0
    jne 1f
    call .Lneeds_bit
    jc 1f
    lock btr [rip + .Lstart + {FILTER}], r10
    call .Lneeds_bit
    jnc 1f
    lock bts [rip + .Lstart + {FILTER}], r10
1:  ret

# Sets the carry if a sampled block has, or may have, the hash in r10. Changes only rax and r11.
.Lneeds_bit:
    bt [rip + .Lstart + {OVERFLOWED}], r10
    jc 3f
    bucket
1:  mov rax, [r11]
    test rax, rax
    jz 2f
    hash eax
    cmp eax, r10d
    stc
    je 3f
2:  add r11, 8
    test r11b, 63
    jnz 1b
3:  ret

# Sets the carry if the return address in rdi lies in the allocator or the gate. Keeps rax.
.Lis_allocator_code:
    lea rsi, [rip + .Lstart + {ALLOCATOR_CODE}]
    mov rcx, [rsi]
1:  cmp [rsi + 8], rdi
    jae 2f
    cmp rdi, [rsi + 16]
    jb 3f
2:  add rsi, 16
    sub rcx, 1
    jnz 1b
3:  ret

.Lspend_credit:
    lock dec qword ptr [rip + .Lstart + {CREDIT}]
    jg 1f
    mov rax, [rip + .Lstart + {REFILL}]
    mov [rip + .Lstart + {CREDIT}], rax
    mov rax, [rip + .Lstart + {INTERVAL}]
    add rax, rax
    mov ecx, {MIN_INTERVAL}
    cmp rax, rcx
    cmovb rax, rcx
    mov rcx, {MAX_INTERVAL}
    cmp rax, rcx
    cmova rax, rcx
    mov [rip + .Lstart + {INTERVAL}], rax
1:  ret

# Winds up the countdown at rdi again, and returns the interval at which it was last wound.
#
# The distance is exponential, and so has no memory: threads may share a countdown, and one may be
# reset, with no bias. Von Neumann's method draws it with comparisons alone: a uniform number is the
# fraction if the falling run that it starts is odd in length, and each failure adds one.
.Lrewind:
    mov r8, [rip + .Lstart + {INTERVAL}]
    xor r9d, r9d
    test r8, r8
    jz 4f
    mov r9d, 1
    sub r9, r8
1:  add r9, r8
    call .Lrandom
    mov r10, rax
    xor esi, esi
2:  mov r11, rax
    not esi
    call .Lrandom
    cmp rax, r11
    jb 2b
    test esi, esi
    jz 1b
    mov rax, r10
    mul r8
    add r9, rdx
4:  mov [rdi], r9
    mov rax, [rdi + 8]
    mov [rdi + 8], r8
    ret

# SplitMix64. Changes only rax and rcx.
.Lrandom:
    mov rax, 0x9e3779b97f4a7c15
    lock xadd [rip + .Lstart + {RANDOM_STATE}], rax
    .irp shift, 30, 27, 31
    mov rcx, rax
    shr rcx, \shift
    xor rax, rcx
    .if \shift == 30
    mov rcx, 0xbf58476d1ce4e5b9
    imul rax, rcx
    .elseif \shift == 27
    mov rcx, 0x94d049bb133111eb
    imul rax, rcx
    .endif
    .endr
    ret
    export end

# A detour has a borrowed thread make one system call, with all signals blocked. Its tracer stops the
# thread after that call, and sends it to the next or puts it back. But the tracer may die at any moment,
# so the rest of the detour leads the thread home without help.
#
# After the code come the signal mask, the registers below, and where to go on. No instruction here
# touches the flags or the stack, which may be a fiber's with no room left.
    export detour                           # For a call that returns a new descriptor.
    syscall
    mov r8, rax
    jmp 1f
    export detour_with_file                 # For a call that has that descriptor in r8.
    syscall
1:  mov edi, r8d
    mov eax, 3                              # close
    export detour_plain
    syscall
    mov edi, 2                              # SIG_SETMASK
    lea rsi, [rip + 2f]
    mov edx, 0
    mov r10d, 8
    mov eax, 14                             # rt_sigprocmask
    syscall
    mov rax, [rsi + 8]
    mov rcx, [rsi + 16]
    mov rdx, [rsi + 24]
    mov rdi, [rsi + 32]
    mov r8, [rsi + 40]
    mov r9, [rsi + 48]
    mov r10, [rsi + 56]
    mov r11, [rsi + 64]
    mov rsi, [rsi + 72]
    jmp [rip + 2f + 80]
2:  export detour_end

    .purgem export
    .purgem hash
    .purgem bucket
    .purgem locate
    .purgem probe
    .popsection
