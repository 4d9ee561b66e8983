/* Functions that are never called, with over 200,000 rows of unwind table between them. */
    .text
    .rept 2000
    .cfi_startproc
    .rept 52
    nop
    .cfi_adjust_cfa_offset 8
    nop
    .cfi_adjust_cfa_offset -8
    .endr
    ret
    .cfi_endproc
    .endr

    .section .note.GNU-stack, "", %progbits
