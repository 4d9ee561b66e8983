// A detour has a borrowed thread make one system call, with all signals blocked. Its tracer stops the
// thread after that call, and sends it to the next or puts it back. But the tracer may die at any moment,
// so the rest of the detour leads the thread home without help.
//
// No jump on arm64 leaves every register as it was, and a system call discards most of the state of SVE.
// So the way home is `rt_sigreturn`, with a signal frame that the tracer has put after the code. The thread's
// own stack is not used, since it may be a fiber's with no room left.
//
// The frame's first 144 bytes are never read, so they are left out but for the last 16. Those hold the
// detour's length, and where to go on after `restart_syscall` or 0.
    .equ .Lleft_out, 128
    .equ .Lmask, 168 - .Lleft_out
    .equ .Lregisters, 312 - .Lleft_out

    .balign 16
    export detour                           // For a call that returns a new descriptor.
    svc 0
    mov x4, x0
    b 1f
    export detour_with_file                 // For a call that has that descriptor in x4.
    svc 0
1:  mov w0, w4
    mov x8, 57                              // close
    export detour_plain
    svc 0
    adr x5, 3f
    ldr x8, [x5, 8]
    cbnz x8, 2f
    sub sp, x5, .Lleft_out
    mov x8, 139                             // rt_sigreturn
    svc 0

// That call would make the kernel forget how long a sleep has left to run. So a thread that was to resume
// one does that here. The kernel has overwritten its x8 for that anyway, which frees a register for the jump.
2:  mov x0, 2                               // SIG_SETMASK
    add x1, x5, .Lmask
    mov x2, 0
    mov x3, 8
    mov x8, 135                             // rt_sigprocmask
    svc 0
    mov x8, 128                             // restart_syscall
    svc 0
    ldr x8, [x5, 8]
    ldp x1, x2, [x5, .Lregisters + 8]
    ldp x3, x4, [x5, .Lregisters + 24]
    ldr x5, [x5, .Lregisters + 40]
    ret x8                                  // Unlike `br`, this needs no landing pad.
    .balign 16
3:  export detour_end

    .irp name, export, probe, place, enter, leave, unless, hash, bucket, bit, test_bit, change_bit
    .purgem \name
    .endr
    .popsection
