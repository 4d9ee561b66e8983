fn main() {
    rust_programs::run();
}
