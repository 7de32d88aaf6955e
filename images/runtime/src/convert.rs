//! Between the engine's registers and those of an event.

use core::ops::Range;

use pinball_engine::vector::{VectorState, part};
use pinball_format::event::Vectors;

/// The registers by name, without their trailing zeros.
pub fn name_vectors(state: &VectorState) -> Vectors<'_> {
    let bytes = &state.0;
    let trimmed = |part: Range<usize>| {
        let part = &bytes[part];
        &part[..part.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    };
    Vectors {
        fcw: u16::from_le_bytes([bytes[0], bytes[1]]),
        fsw: u16::from_le_bytes([bytes[2], bytes[3]]),
        ftw: bytes[4],
        mxcsr: u32::from_le_bytes(bytes[part::MXCSR].as_chunks().0[0]),
        x87: trimmed(part::X87),
        xmm: trimmed(part::XMM),
        ymm_high: trimmed(part::YMM_HIGH),
        masks: trimmed(part::MASKS),
        zmm_high: trimmed(part::ZMM_HIGH),
        zmm_extra: trimmed(part::ZMM_EXTRA),
    }
}

/// The inverse of [`name_vectors`]. `None` if a part is too long.
pub fn place_vectors(vectors: &Vectors) -> Option<VectorState> {
    let mut state = VectorState::INITIAL;
    let parts: [(Range<usize>, &[u8]); 10] = [
        (0..2, &vectors.fcw.to_le_bytes()),
        (2..4, &vectors.fsw.to_le_bytes()),
        (4..5, &[vectors.ftw]),
        (part::MXCSR, &vectors.mxcsr.to_le_bytes()),
        (part::X87, vectors.x87),
        (part::XMM, vectors.xmm),
        (part::YMM_HIGH, vectors.ymm_high),
        (part::MASKS, vectors.masks),
        (part::ZMM_HIGH, vectors.zmm_high),
        (part::ZMM_EXTRA, vectors.zmm_extra),
    ];
    for (part, bytes) in parts {
        state.0[part].get_mut(..bytes.len())?.copy_from_slice(bytes);
    }
    Some(state)
}
