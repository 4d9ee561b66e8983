// The pieces that `stub.rs` puts together. Each runs on into whatever follows it in a stub.

// Puts in x10 the size of a copy of the string at x13, of which at most x11 bytes are taken.
    export measure_string
    mov x10, 0
    cbz x13, 2f
1:  cmp x10, x11
    b.hs 2f
    ldrb w12, [x13, x10]
    cbz w12, 2f
    add x10, x10, 1
    b 1b
2:  add x10, x10, 1

// Multiplies the size in x10 by x11. A product that overflows becomes too much to get.
    export multiply
    umulh x12, x10, x11
    mul x10, x10, x11
    cmp x12, 0
    csinv x10, x10, xzr, eq

// Sets the carry if the size in x10 is 0, or more than x11.
    export compare_size
    sub x12, x10, 1
    cmp x12, x11

// Takes the size in x10 from one of the countdowns at x12, and leaves x9 pointing at that one. Threads have
// stacks of their own, so the stack pointer spreads them over the countdowns.
    export count_down
    mov x9, sp
    lsr w9, w9, 16
    mov w11, {HASH_FACTOR}
    mul w9, w9, w11
    and w9, w9, (64 << {COUNTDOWN_BITS}) - 64
    add x9, x9, x12
    ldr x11, [x9]
    subs x11, x11, x10
    str x11, [x9]

// Clears the zero flag if the filter at x12 says that the block at x13 may have been sampled.
    export test_filter
    hash w11, w13
    lsr w14, w11, 6
    ldr x14, [x12, x14, lsl 3]
    lsr x14, x14, x11
    tst x14, 1
    export pieces_end

