//! What the kernels do differently on each processor.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Lanes;

pub(crate) struct Tuning {
    /// Strips of two vectors across an fp32 tile, which has six rows.
    pub strips: usize,
    /// The sums that share a dot product, so that none waits for the one before.
    pub chains: usize,
    /// The columns whose dot products with a single row are taken side by side; then the same for a table's.
    pub abreast: [usize; 2],
    /// The rows and the columns that are, if there are more than two rows.
    pub block: [usize; 2],
    /// The stretches of memory that a thread reads fastest, in turns.
    pub streams: usize,
    /// How many bytes early a stream is asked for. Without one, [`ahead_with_avx_512`] says.
    pub ahead: Option<usize>,
}

/// Measured on Xeons, Zen 4 and Zen 5.
#[cfg(target_arch = "x86_64")]
pub const AVX_512: Tuning =
    Tuning { strips: 2, chains: 2, abreast: [1, 1], block: [4, 2], streams: 1, ahead: None };
/// Measured on Zen 3, which is slowed if it is asked a whole page ahead. Zen 1 needs the asking.
#[cfg(target_arch = "x86_64")]
pub const AVX_2: Tuning =
    Tuning { strips: 1, chains: 1, abreast: [4, 4], block: [4, 2], streams: 4, ahead: Some(1536) };
/// Not measured: sized for 32 registers and for four multiply-adds a cycle, each of which takes four.
#[cfg(target_arch = "aarch64")]
pub const NEON: Tuning =
    Tuning { strips: 2, chains: 2, abreast: [4, 2], block: [4, 2], streams: 1, ahead: Some(8192) };
pub const PORTABLE: Tuning =
    Tuning { strips: 1, chains: 2, abreast: [1, 1], block: [2, 2], streams: 1, ahead: Some(0) };

const PAGE: usize = 4096;
/// Stands for asking for the next four pages in turns.
const IN_TURNS: usize = usize::MAX;
/// A `LazyLock` would put a call into the inner loops.
static AHEAD: AtomicUsize = AtomicUsize::new(0);

/// A Xeon reads much faster from several pages at once. Zen 4 is fastest left alone.
#[cfg(target_arch = "x86_64")]
fn ahead_with_avx_512(maker: &[u8; 4], family: u32) -> usize {
    const ZEN_5: u32 = 0x1a;
    match (maker, family) {
        (b"Genu", _) => IN_TURNS,
        (b"Auth", ZEN_5..) => 2 * PAGE,
        _ => 0,
    }
}

#[cfg(target_arch = "x86_64")]
pub fn learn_processor() {
    use std::arch::x86_64::__cpuid;
    static ASKED: std::sync::Once = std::sync::Once::new();
    ASKED.call_once(|| {
        let (maker, signature) = (__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax);
        AHEAD.store(
            ahead_with_avx_512(&maker, ((signature >> 8) & 0xf) + ((signature >> 20) & 0xff)),
            Relaxed,
        );
    });
}

/// Says that memory is being read in order, and has got to this line.
#[inline(always)]
pub fn stream_past<L: Lanes>(l: L, address: *const u8) {
    const PAGES: usize = 4;
    match L::TUNING.ahead.unwrap_or_else(|| AHEAD.load(Relaxed)) {
        0 => {}
        IN_TURNS => {
            let within = address.addr() % (PAGES * PAGE);
            let ahead = (PAGES + within / 64 % PAGES) * PAGE + within / PAGES;
            l.prefetch(address.wrapping_sub(within).wrapping_add(ahead));
        }
        ahead => l.prefetch(address.wrapping_add(ahead)),
    }
}
