//! The tokens of MIL text. It has no keywords: what a name means depends on its place.

use logos::{FilterResult, Lexer, Logos};

#[derive(Logos, Clone, Copy, Debug, PartialEq, Eq)]
#[logos(skip r"[ \t\r\n\f\u{feff}]+")]
pub enum Token {
    #[regex("[A-Za-z_][A-Za-z0-9_@]*")]
    Name,
    #[regex(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")]
    #[regex(r"[-+]?0[xX]([0-9a-fA-F]+(\.[0-9a-fA-F]*)?|\.[0-9a-fA-F]+)([pP][-+]?[0-9]+)?")]
    #[regex("[-+](inf|nan)")]
    Number,
    #[regex(r#""([^"\\\n]|\\[^\n])*""#)]
    String,
    #[regex(r"[()\[\]{}<>,;=?]|->")]
    Symbol,
    /// Never produced: the callbacks skip comments.
    #[token("//", skip_line)]
    #[token("/*", skip_block)]
    Comment,
    /// Text that is no token.
    Stray,
    End,
}

fn skip_line(lexer: &mut Lexer<'_, Token>) -> FilterResult<(), ()> {
    lexer.bump(lexer.remainder().find('\n').unwrap_or(lexer.remainder().len()));
    FilterResult::Skip
}

fn skip_block(lexer: &mut Lexer<'_, Token>) -> FilterResult<(), ()> {
    let Some(length) = lexer.remainder().find("*/") else { return FilterResult::Error(()) };
    lexer.bump(length + 2);
    FilterResult::Skip
}
