// What comes before and after the selector in a run. A block takes a chain.

struct ChainLanes {
    u32 of[MAX_CHAINS];
};

// `Chain::moved_on` in selection.rs.
KERNEL follow_chains(const Lane* lanes, const ChainLanes chain_lanes, Chain* chains) {
    await_earlier_kernels();
    const Lane lane = lanes[chain_lanes.of[blockIdx.x]];
    Chain& chain = chains[blockIdx.x];
    chain.anchor = lane.last;
    chain.position += lane.gained;
    chain.round[0] += lane.gained;
    chain.round[1] += chain.round[0] < lane.gained;
}

// Gives each row of a lane but the last its drafted token, and in `tests` what the ratio test needs, or the token NONE.
KERNEL take_drafts(const Lane* lanes, const ChainLanes chain_lanes, const Chain* chains, const Drawn* drawn, u32 depth,
                   Drawn* tests) {
    constexpr u32 WORDS = sizeof(Drawn) / 4;
    await_earlier_kernels();
    const Lane lane = lanes[chain_lanes.of[blockIdx.x]];
    for (u32 i = threadIdx.x; i < (lane.rows - 1) * WORDS; i += blockDim.x) {
        u32 word = ((const u32*)(drawn + blockIdx.x * depth))[i];
        if (i % WORDS == 0) {
            const bool failed = word == NOT_FINITE || word == NOTHING_ALLOWED;
            lane.tokens[lane.gained + i / WORDS] = failed ? 0 : word;
            if (failed || !chains[blockIdx.x].by_ticket) word = NONE;
        }
        ((u32*)(tests + lane.first_row))[i] = word;
    }
}
