//! Packs eight *quads* of four codes into as many words as a code has bits, so that few shifts and masks unpack them.

const QUADS: usize = 8;
/// The lowest bit of each byte.
const EACH_BYTE: u32 = 0x0101_0101;

pub type Pieces = [[Piece; 3]; QUADS];

/// Some bits of a quad's codes: `(word >> shift) & mask` in each byte.
#[derive(Clone, Copy)]
pub struct Piece {
    pub word: usize,
    pub shift: u32,
    pub mask: u32,
}

/// Where the codes of each quad lie in `bits` words. The first quads have the low bits of a word each, and
/// the others share the bits above those. Unused pieces have no mask.
pub const fn pieces(bits: usize) -> Pieces {
    let (mut pieces, spare) = ([[Piece { word: 0, shift: 0, mask: 0 }; 3]; QUADS], 8 - bits);
    let mut bit = 0;
    while bit < QUADS * bits {
        let (quad, place) = (bit / bits, bit % bits);
        let (index, word, from) = if quad < bits {
            (0, quad, place)
        } else {
            let above = bit - bits * bits;
            (above / spare - (above - place) / spare, above / spare, bits + above % spare)
        };
        let mask = pieces[quad][index].mask | EACH_BYTE << place;
        pieces[quad][index] = Piece { word, shift: (from - place) as u32, mask };
        bit += 1;
    }
    pieces
}

/// The words past the type's bits are zero.
#[inline(always)]
pub fn pack_codes(pieces: &Pieces, quads: [[u8; 4]; QUADS]) -> [u32; QUADS] {
    let mut words = [0; QUADS];
    for (quad, pieces) in quads.into_iter().zip(pieces) {
        for piece in pieces {
            words[piece.word] |= (u32::from_le_bytes(quad) & piece.mask) << piece.shift;
        }
    }
    words
}
