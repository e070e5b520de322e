//! Ops that are a reshape, a transpose and a reshape, and `einsum`, which is a product between transposes.

use anekit_base::{Error, Result};

use crate::call::mistake;
use crate::{Builder, Op, Parts, Value};

fn image(parts: Parts<'_>) -> Result<[usize; 4]> {
    let x = parts.call.ty("x");
    x.shape.as_slice().try_into().map_err(|_| mistake(format!("`x` is {x}, but must have 4 axes")))
}

fn divided(extent: usize, factor: usize) -> Result<usize> {
    match extent % factor {
        0 => Ok(extent / factor),
        _ => Err(mistake(format!("an axis of {extent} does not divide into blocks of {factor}"))),
    }
}

fn shuffle(b: &mut Builder, x: Value, split: [usize; 6], perm: [usize; 6], to: [usize; 4]) -> Result<Value> {
    let moved = b.reshape(x, &split).and_then(|split| b.transpose(split, &perm))?;
    b.reshape(moved, &to)
}

/// The operand after `x`, which each of these ops names differently.
fn block(parts: Parts<'_>) -> Result<usize> {
    Ok(parts.call.sizes(parts.call.op.schema().slots[1].name, 1)?[0])
}

pub fn to_space(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let ([n, c, h, w], r) = (image(parts)?, block(parts)?);
    let c = divided(c, r * r)?;
    let (split, perm) = match parts.call.op {
        Op::PixelShuffle => ([n, c, r, r, h, w], [0, 1, 4, 2, 5, 3]),
        _ => ([n, r, r, c, h, w], [0, 3, 4, 1, 5, 2]),
    };
    shuffle(b, parts.value("x"), split, perm, [n, c, h * r, w * r])
}

pub fn to_depth(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let ([n, c, h, w], r) = (image(parts)?, block(parts)?);
    let (h, w) = (divided(h, r)?, divided(w, r)?);
    let perm = if parts.call.op == Op::PixelUnshuffle { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    shuffle(b, parts.value("x"), [n, c, h, r, w, r], perm, [n, c * r * r, h, w])
}

pub fn einsum(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let equation = parts.call.text("equation").replace(' ', "");
    // Letters are renamed in the order in which they first appear.
    let mut seen = Vec::new();
    let rename = |letter: char| {
        if letter.is_alphabetic() && !seen.contains(&letter) {
            seen.push(letter);
        }
        seen.iter().zip('a'..).find(|(seen, _)| **seen == letter).map_or(letter, |(_, name)| name)
    };
    let perm: &[usize] = match equation.chars().map(rename).collect::<String>().as_str() {
        "abcd,adce->abce" => &[0, 2, 1, 3],
        "abc,cbd->abd" => &[1, 0, 2],
        _ => {
            return Err(Error::unsupported(
                format!("`equation` is {equation:?}, which is not implemented"),
                "use nchw,nwhu->nchu or chw,whr->chr, the two that MIL has",
            ));
        }
    };
    let &[x, y] = parts.inputs else { return Err(mistake("`values` must be two tensors")) };
    let (x, y) = (b.transpose(x, perm)?, b.transpose(y, perm)?);
    b.matmul(x, y, false, false).and_then(|product| b.transpose(product, perm))
}
