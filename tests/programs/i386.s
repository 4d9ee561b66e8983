# A 32-bit program, which says that it is ready and waits for its input to end.
    .globl _start
_start:
    mov $4, %eax; mov $1, %ebx; mov $line, %ecx; mov $6, %edx; int $0x80
    mov $3, %eax; mov $0, %ebx; int $0x80
    mov $1, %eax; int $0x80
    .data
line: .ascii "ready\n"
