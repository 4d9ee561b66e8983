//! Allocates through Rust's collections, on several threads, and prints what it holds as truth.h does.

use std::hint::black_box;
use std::io::stdin;
use std::thread;

/// Returns the bytes that it leaks.
type Site = fn() -> usize;

#[repr(align(256))]
struct Aligned(#[expect(dead_code, reason = "only its size matters")] [u8; 512]);

#[inline(never)]
fn grow_vector() -> usize {
    let mut vector = Vec::new();
    (0..5000_u32).for_each(|value| black_box(&mut vector).push(value));
    let bytes = vector.capacity() * size_of::<u32>();
    vector.leak();
    bytes
}

#[inline(never)]
fn box_aligned() -> usize {
    size_of_val(Box::leak(black_box(Box::new(Aligned([0; 512])))))
}

#[inline(never)]
fn zero_and_drop() -> usize {
    drop(black_box(vec![0_u8; 9000]));
    // The mimalloc crate asks for small blocks in whole words, so this size is one that it does not round.
    black_box(vec![0_u8; 776]).leak().len()
}

pub fn run() {
    let wait = || stdin().read_line(&mut String::new());
    println!("ready");
    let _ = wait();
    let sites: [(&str, Site); 3] = [
        ("grow_vector", grow_vector),
        ("box_aligned", box_aligned),
        ("zero_and_drop", zero_and_drop),
    ];
    for (name, site) in sites {
        let threads =
            [(); 4].map(|()| thread::spawn(move || (0..25).map(|_| site()).sum::<usize>()));
        let bytes: usize = threads.into_iter().flat_map(|thread| thread.join()).sum();
        println!("truth rust_programs::{name} {bytes}");
    }
    println!("done");
    let _ = wait();
}
