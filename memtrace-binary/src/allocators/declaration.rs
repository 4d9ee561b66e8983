//! An allocator that the user describes, such as `pool_alloc(_, size) pool_free(_, pointer)`.

use std::str::FromStr;

use memtrace_common::probe::Role;

use super::signature::{MALLOC, Signature};

/// Later arguments than these are not passed in registers.
const MAX_ARGUMENTS: usize = 6;
const MAX_FUNCTIONS: usize = 64;
const WORDS: [&str; 4] = ["size", "count", "pointer", "out"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declaration(Vec<(String, Signature)>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeclarationError {
    #[error("`{0}` is not a function with its arguments. Write it like pool_alloc(_, size)")]
    Malformed(String),
    #[error("{function} has an argument `{word}`. Each must be size, count, pointer, out or _")]
    UnknownWord { function: String, word: String },
    #[error("{function} has `{word}` twice. Write _ for an argument that memtrace does not need")]
    RepeatedWord { function: String, word: &'static str },
    #[error("{function} has `{word}` after its sixth argument, where memtrace cannot read it")]
    TooLate { function: String, word: &'static str },
    #[error(
        "the arguments of {0} do not say what it does. It needs size to allocate, pointer to free, or \
         both to resize; count and out go with size, and out never with pointer"
    )]
    Meaningless(String),
    #[error("{0} is declared twice. Keep one")]
    RepeatedFunction(String),
    #[error("none of its functions allocates. Add one that has a size, like pool_alloc(size)")]
    NeverAllocates,
    #[error(
        "none of its functions frees, so every block would pass for a leak. Add one that has a pointer, \
         like pool_free(pointer), in the same value"
    )]
    NeverFrees,
    #[error("it has more than {MAX_FUNCTIONS} functions")]
    TooLong,
}

impl Declaration {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.functions().map(|(name, _)| name)
    }

    pub(super) fn functions(&self) -> impl Iterator<Item = (&str, Signature)> {
        self.0.iter().map(|(name, signature)| (name.as_str(), *signature))
    }
}

impl FromStr for Declaration {
    type Err = DeclarationError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_separator = |c: char| c.is_whitespace() || c == ',' || c == ';';
        let pieces = text.split_inclusive(')').map(|piece| piece.trim_matches(is_separator));
        let mut functions: Vec<(String, Signature)> = Vec::new();
        for piece in pieces.filter(|piece| !piece.is_empty()) {
            let (name, signature) = function(piece)?;
            if functions.iter().any(|(earlier, _)| *earlier == name) {
                return Err(DeclarationError::RepeatedFunction(name));
            } else if functions.len() == MAX_FUNCTIONS {
                return Err(DeclarationError::TooLong);
            }
            functions.push((name, signature));
        }
        check_roles(functions.iter().map(|&(_, signature)| signature))?;
        Ok(Self(functions))
    }
}

/// Fails unless these functions can both allocate and free.
pub(super) fn check_roles(
    mut signatures: impl Iterator<Item = Signature> + Clone,
) -> Result<(), DeclarationError> {
    // A function that resizes frees too, when it is given a size of 0.
    let frees = |it: Signature| it.pointer.is_some() && it.role != Role::ALLOCATE_INTO;
    if !signatures.clone().any(|signature| signature.role.allocates()) {
        return Err(DeclarationError::NeverAllocates);
    }
    signatures.any(frees).ok_or(DeclarationError::NeverFrees)
}

fn function(text: &str) -> Result<(String, Signature), DeclarationError> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:.$".contains(c))
    };
    let parts = text.strip_suffix(')').and_then(|call| call.split_once('('));
    let Some((name, arguments)) = parts.filter(|(name, _)| is_name(name.trim_end())) else {
        return Err(DeclarationError::Malformed(text.to_owned()));
    };
    let (function, mut positions) = (name.trim_end().to_owned(), [None; WORDS.len()]);
    let words = arguments.split(',').map(str::trim).filter(|_| !arguments.trim().is_empty());
    for (position, given) in words.enumerate().filter(|(_, word)| *word != "_") {
        let Some(index) = WORDS.iter().position(|word| word.eq_ignore_ascii_case(given)) else {
            return Err(DeclarationError::UnknownWord { function, word: given.to_owned() });
        };
        let word = WORDS[index];
        if positions[index].replace(position).is_some() {
            return Err(DeclarationError::RepeatedWord { function, word });
        } else if position >= MAX_ARGUMENTS {
            return Err(DeclarationError::TooLate { function, word });
        }
    }
    let [size, count, pointer, out] = positions;
    let role = match positions {
        [None, None, Some(_), None] => Role::FREE,
        [Some(_), _, _, None] => Role::ALLOCATE,
        [Some(_), _, None, Some(_)] => Role::ALLOCATE_INTO,
        _ => return Err(DeclarationError::Meaningless(function)),
    };
    Ok((function, Signature { role, pointer: pointer.or(out), size, count, ..MALLOC }))
}

#[cfg(test)]
mod tests {
    use super::super::signature::{CALLOC, FREE, POSIX_MEMALIGN, REALLOC};
    use super::*;

    #[test]
    fn the_arguments_say_what_each_function_does_however_they_are_spaced() {
        let expected = [("a", CALLOC), ("b", POSIX_MEMALIGN), ("c", REALLOC), ("n::d", FREE)];
        for text in [
            "a(count,size) b(out,_,size) c(pointer,size) n::d(pointer)",
            " a (count, Size),\r\n\tb( out , _ , size );c(POINTER, size, _), n::d(pointer); ",
        ] {
            let declaration: Declaration = text.parse().unwrap();
            assert_eq!(declaration.functions().collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, phrase) in [
            ("", "none of its functions allocates"),
            ("get(size) put", "`put` is not a function"),
            ("void *get(size)", "`void *get(size)` is not a function"),
            ("get(sise) put(pointer)", "get has an argument `sise`"),
            ("get(size,) put(pointer)", "get has an argument ``"),
            ("get(size, size) put(pointer)", "get has `size` twice"),
            ("get(_,_,_,_,_,_,size) put(pointer)", "get has `size` after its sixth"),
            ("get(size) put()", "the arguments of put do not say"),
            ("get(out, pointer, size)", "the arguments of get do not say"),
            ("get(size) get(pointer)", "get is declared twice"),
            ("get(out, size)", "none of its functions frees"),
            ("put(pointer)", "none of its functions allocates"),
        ] {
            let message = text.parse::<Declaration>().unwrap_err().to_string();
            assert!(message.contains(phrase), "{text}: {message}");
        }
    }
}
