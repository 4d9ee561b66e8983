/* The instructions that the programs need beside C, for each processor. */
#pragma once

#include <stdint.h>
#include <sys/syscall.h>

#if defined(__x86_64__)

/* The first release of glibc for this processor has this version of each symbol. */
#define OLDEST_GLIBC "GLIBC_2.2.5"
/* An entry of the program that calls `main` with no help from libc. */
#define BARE_START "_start: .cfi_startproc; .cfi_undefined rip; mov (%rsp), %edi; lea 8(%rsp), %rsi; call main; .cfi_endproc\n"
/* Calls the function in the first argument, and never returns. */
#define CALL_AND_STAY "call *%rdi; ud2"
/* A function with a frame pointer that calls its second argument: push %rbp; mov %rsp, %rbp; call *%rsi; pop %rbp; ret */
#define CALLING_CODE (unsigned char[]){0x55, 0x48, 0x89, 0xe5, 0xff, 0xd6, 0x5d, 0xc3}
/* Goes on in a copy of the code that lies so far away. */
#define JUMP_BY(distance) __asm__ volatile("lea 1f(%%rip), %%rax; add %0, %%rax; jmp *%%rax; 1:" : : "r"(distance) : "rax", "memory")

/* Runs a function on another stack, as if `caller` had called it, or nothing. */
static inline void switch_stack(uintptr_t *top, void (*to)(void), void (*argument)(void), void (*caller)(void)) {
    if (caller) *--top = (uintptr_t)caller;
    __asm__ volatile("mov %0, %%rsp; jmp *%1" : : "r"(top), "r"(to), "D"(argument) : "memory");
}

/* Reads one byte of the input, with the stack pointer at `top`. */
static inline void read_on_stack(char *top, char *byte) {
    long result = SYS_read;
    __asm__ volatile("xchg %%rsp, %%rbx; syscall; xchg %%rsp, %%rbx" : "+a"(result) : "b"(top), "D"(0), "S"(byte), "d"(1) : "rcx", "r11", "memory");
}

#elif defined(__aarch64__)

#define OLDEST_GLIBC "GLIBC_2.17"
#define BARE_START "_start: .cfi_startproc; .cfi_undefined x30; bti c; ldr w0, [sp]; add x1, sp, 8; bl main; .cfi_endproc\n"
#define CALL_AND_STAY "bti c; blr x0; brk 0"
/* stp x29, x30, [sp, -16]!; mov x29, sp; blr x1; ldp x29, x30, [sp], 16; ret */
#define CALLING_CODE (uint32_t[]){0xa9bf7bfd, 0x910003fd, 0xd63f0020, 0xa8c17bfd, 0xd65f03c0}
#define JUMP_BY(distance) __asm__ volatile("adr x9, 1f; add x9, x9, %0; ret x9; 1:" : : "r"(distance) : "x9", "memory")

static inline void switch_stack(uintptr_t *top, void (*to)(void), void (*argument)(void), void (*caller)(void)) {
    __asm__ volatile("mov x16, %1; mov x0, %2; mov x30, %3; mov sp, %0; br x16" : : "r"(top), "r"(to), "r"(argument), "r"(caller) : "x0", "x16", "x30", "memory");
}

static inline void read_on_stack(char *top, char *byte) {
    __asm__ volatile("mov x9, sp; mov sp, %0; mov x0, 0; mov x1, %1; mov x2, 1; mov x8, %2; svc 0; mov sp, x9" : : "r"(top), "r"(byte), "i"(SYS_read) : "x0", "x1", "x2", "x8", "x9", "memory");
}

#endif
