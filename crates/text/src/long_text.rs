//! Tokenizes a long text piece by piece, because `tokenizers` takes about 100 bytes for each byte of text.
//!
//! No place is safe to cut for every tokenizer. So pieces overlap, and are joined in the middle of the
//! overlap only if both give the same tokens there.

use std::ops::Range;

use anekit_base::Result;

const PIECE: usize = 1 << 16;
const OVERLAP: usize = 1 << 10;

/// A token, and the bytes of text that it stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Located {
    pub id: u32,
    pub bytes: Range<usize>,
}

/// Appends to `ids` what `locate` would give for `text`, but may stop once there are more than `limit`.
pub(crate) fn encode(
    text: &str,
    limit: usize,
    locate: impl Fn(&str) -> Result<Vec<Located>>,
    ids: &mut Vec<u32>,
) -> Result<()> {
    let piece = |start: usize, size: usize| -> Result<_> {
        let range = text.floor_char_boundary(start)..text.floor_char_boundary(start + size);
        let mut tokens = locate(&text[range.clone()])?;
        for Located { bytes, .. } in &mut tokens {
            *bytes = bytes.start + range.start..bytes.end + range.start;
        }
        Ok((range, tokens))
    };
    let ((mut range, mut tokens), mut done) = (piece(0, PIECE)?, 0);
    while range.end < text.len() {
        let is_settled = |token: &&Located| token.bytes.end + OVERLAP < range.end;
        let settled = || starting_in(&tokens, done..usize::MAX).take_while(is_settled);
        if ids.len() + settled().count() > limit {
            ids.extend(settled().map(|token| token.id));
            return Ok(());
        }
        let (next_range, next_tokens) = piece(range.end - OVERLAP, PIECE)?;
        let joint = range.end - OVERLAP / 2;
        let around = joint - OVERLAP / 4..joint + OVERLAP / 4;
        let shared = || starting_in(&tokens, around.clone());
        if shared().next().is_some() && shared().eq(starting_in(&next_tokens, around.clone())) {
            ids.extend(starting_in(&tokens, done..joint).map(|token| token.id));
            (range, tokens, done) = (next_range, next_tokens, joint);
        } else {
            (range, tokens) = piece(range.start, 2 * range.len())?;
        }
    }
    ids.extend(starting_in(&tokens, done..usize::MAX).map(|token| token.id));
    Ok(())
}

fn starting_in(tokens: &[Located], bytes: Range<usize>) -> impl Iterator<Item = &Located> {
    tokens.iter().filter(move |token| bytes.contains(&token.bytes.start))
}
