//! From a linker's symbol to the plain name of a function.

use cpp_demangle::{DemangleOptions, Symbol};

/// Expanded templates can run to megabytes.
const MAX_NAME_BYTES: usize = 2048;

pub fn plain_name(symbol: &str) -> String {
    let symbol = symbol.split('@').next().unwrap_or(symbol);
    let cpp = || {
        let options = DemangleOptions::new().no_params().no_return_type();
        Symbol::new(without_clone_suffix(symbol)).ok()?.demangle_with_options(&options).ok()
    };
    let mut name = match rustc_demangle::try_demangle(symbol) {
        // A plain C++ name in a namespace parses as Rust too, and reads the same.
        Ok(rust) => format!("{rust:#}"),
        Err(_) if symbol.starts_with("_Z") => cpp().unwrap_or_else(|| symbol.to_owned()),
        Err(_) => without_clone_suffix(symbol).to_owned(),
    };
    name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
    name
}

/// Compilers split and specialize functions, and these pieces are still the same function.
fn without_clone_suffix(symbol: &str) -> &str {
    let suffixes = [".cold", ".constprop.", ".isra.", ".part.", ".lto_priv.", ".llvm."];
    &symbol
        [..suffixes.iter().filter_map(|suffix| symbol.find(suffix)).min().unwrap_or(symbol.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_out_plain() {
        for (symbol, name) in [
            ("_ZN5cache5Store6insertEPKcm", "cache::Store::insert"),
            ("_ZN5cache4growIiEEvm.cold", "cache::grow<int>"),
            ("_Znwm", "operator new"),
            ("_ZN4leak5fill_17h0123456789abcdefE", "leak::fill_"),
            ("_RNvCs1234_4leak4fill", "leak::fill"),
            ("parse.isra.0", "parse"),
            ("fopen@@GLIBC_2.2.5", "fopen"),
            ("main.(*T).run", "main.(*T).run"),
            ("i", "i"),
            ("_Z", "_Z"),
        ] {
            assert_eq!(plain_name(symbol), name);
        }
    }
}
