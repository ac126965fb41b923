// What comes before and after the selector in a multi-step decode. A block takes a chain.

struct ChainSequences {
    u32 of[MAX_CHAINS];
};

// `Chain::moved_on` and then `Chain::rest_after` in selection.rs.
KERNEL follow_chains(const SequenceProgress* sequences, const ChainSequences chain_sequences, u32 drafted,
                     Chain* chains) {
    await_earlier_kernels();
    const SequenceProgress sequence = sequences[chain_sequences.of[blockIdx.x]];
    Chain& chain = chains[blockIdx.x];
    chain.anchor = drafted ? sequence.tokens[sequence.accepted + drafted - 1] : sequence.last;
    chain.position += sequence.accepted + drafted;
    chain.round[0] += sequence.accepted;
    chain.round[1] += chain.round[0] < sequence.accepted;
}

// Gives up to `depth` rows of a sequence after the first `drafted` their drafted token. Its last row has none. `tests`
// gets what the ratio test needs, or the token NONE where there is no such test.
KERNEL take_drafts(const SequenceProgress* sequences, const ChainSequences chain_sequences, const Chain* chains,
                   const Drawn* drawn, u32 drafted, u32 depth, Drawn* tests) {
    constexpr u32 WORDS = sizeof(Drawn) / 4;
    await_earlier_kernels();
    const SequenceProgress sequence = sequences[chain_sequences.of[blockIdx.x]];
    for (u32 i = threadIdx.x; i < min(depth, sequence.rows - 1 - drafted) * WORDS; i += blockDim.x) {
        u32 word = ((const u32*)(drawn + blockIdx.x * depth))[i];
        if (i % WORDS == 0) {
            const bool failed = word == NOT_FINITE || word == NOTHING_ALLOWED;
            sequence.tokens[sequence.accepted + drafted + i / WORDS] = failed ? 0 : word;
            if (failed || !chains[blockIdx.x].by_ticket) word = NONE;
        }
        ((u32*)(tests + sequence.first_row + drafted))[i] = word;
    }
}
