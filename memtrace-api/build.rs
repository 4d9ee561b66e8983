//! Compiles the schema with protox, so that no protoc is needed.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["memtrace/v1/memtrace.proto"], ["proto"])?;
    fs::write(
        Path::new(&env::var("OUT_DIR")?).join("descriptors.bin"),
        descriptors.encode_to_vec(),
    )?;
    Ok(tonic_prost_build::configure().btree_map(".").compile_fds(descriptors)?)
}
