//! From a linker's symbol to the plain name of a function.

use std::borrow::Cow;

use cpp_demangle::{DemangleOptions, Symbol};

/// Expanded templates can run to megabytes.
const MAX_NAME_BYTES: usize = 2048;

pub fn plain_name(symbol: &str) -> String {
    let symbol = symbol.split('@').next().unwrap_or(symbol);
    let cpp = || {
        let options = DemangleOptions::new().no_params().no_return_type();
        Symbol::new(without_clone_suffix(symbol)).ok()?.demangle_with_options(&options).ok()
    };
    let name = match rustc_demangle::try_demangle(symbol) {
        // A plain C++ name in a namespace parses as Rust too, and reads the same.
        Ok(rust) => format!("{rust:#}"),
        Err(_) if symbol.starts_with("_Z") => cpp().unwrap_or_else(|| symbol.to_owned()),
        Err(_) => without_clone_suffix(symbol).to_owned(),
    };
    bounded_name(&name, MAX_NAME_BYTES).into_owned()
}

/// The name of a C++ class, from the one in its `type_info`.
pub fn plain_type(mangled: &str) -> Option<String> {
    // GCC puts a star before the name of a class that is local to one file.
    let symbol = format!("_ZTS{}", mangled.trim_start_matches('*'));
    let name = Symbol::new(&symbol).ok()?.demangle().ok()?;
    Some(name.strip_prefix("typeinfo name for ")?.to_owned())
}

/// Brings a name down to `max_bytes` by cutting out its middle, since the end of a template's name is the
/// function itself. A checksum of the whole name takes the middle's place, so that two names stay two.
pub fn bounded_name(name: &str, max_bytes: usize) -> Cow<'_, str> {
    if name.len() <= max_bytes {
        return name.into();
    }
    let mark = format!("…#{:08x}…", crc32fast::hash(name.as_bytes()));
    let room = max_bytes.saturating_sub(mark.len());
    let head = &name[..name.floor_char_boundary(room - room / 4)];
    let tail = &name[name.ceil_char_boundary(name.len() - room / 4)..];
    format!("{head}{mark}{tail}").into()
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
    fn long_names_that_differ_only_in_the_middle_or_at_the_end_stay_apart() {
        let filler = "é".repeat(3000);
        let names = [("a", "get"), ("b", "get"), ("a", "put")]
            .map(|(middle, end)| plain_name(&format!("Big<{filler}{middle}{filler}>::{end}")));
        assert!(
            names[0] != names[1] && names[0].ends_with(">::get") && names[2].ends_with(">::put")
        );
        assert!(names.iter().all(|name| name.len() <= MAX_NAME_BYTES));
    }

    #[test]
    fn the_name_in_a_type_info_becomes_that_of_its_class() {
        assert_eq!(plain_type("N4shop4CartIiEE").unwrap(), "shop::Cart<int>");
        assert_eq!(plain_type("*N12_GLOBAL__N_13JobE").unwrap(), "(anonymous namespace)::Job");
        assert_eq!(plain_type("not a type"), None);
    }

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
