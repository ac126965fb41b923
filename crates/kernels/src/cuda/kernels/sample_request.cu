// What the sampler's kernels are given, and what they leave for each other. `blockIdx.x` is the row.

// These mirror the types of sample_request.rs, sampling.rs and selection.rs.
struct Request {
    float temperature, top_p, min_p;
    u32 top_k, seed[2], choice, position, first_adjustment, adjustments, mask, forced, logprobs, draft;
    float repetition, frequency, presence;
    u32 sequence_id, ahead;
};

struct Adjustment {
    u32 token;
    float penalty, bias;
    u32 generated;
};

struct Drawn {
    u32 token, candidates[32], tickets[32];

    DEVICE double probability(u32 of) const {
        u32 at = 0;
        UNROLL for (u32 step = 16; step; step /= 2) at += candidates[at + step] <= of ? step : 0;
        return candidates[at] == of ? tickets[at] * 0x1p-24 : 0;
    }
};

struct Outcome {
    u32 token, counted;
    float logprob;
    u32 listed;
    u32 top_tokens[MAX_TOP_LOGPROBS];
    float top_logprobs[MAX_TOP_LOGPROBS];
};

// What is known of a row so far. `SURVEY_BYTES` in sampler.rs is its size.
struct Survey {
    // Of each part: its best token, its total weight, and its best token with noise.
    u64 firsts[MAX_PARTS], weights[MAX_PARTS], winners[MAX_PARTS];
    // The best token after step 2.
    u64 first_adjusted;
    // How many tokens belong on the shortlist, which may be more than it holds.
    u64 shortlisted;
    u64 histogram[THREADS], shortlist[MAX_SHORTLIST];

    DEVICE u64 first(u32 parts) const { return block_min(firsts[min(threadIdx.x, parts - 1)]); }
    DEVICE u64 total(u32 parts) const { return block_sum(threadIdx.x < parts ? weights[threadIdx.x] : 0); }
};

// Mirrors `SamplerArguments` in sampler.rs.
struct Sampler {
    const float* logits;
    // Where rows are adjusted. It is null if none is.
    float* copies;
    Survey* surveys;
    // These three lie in pinned host memory. The requests point into the lists.
    const Request* requests;
    const u32* lists;
    Outcome* outcomes;
    // These three serve a multi-step decode.
    SequenceProgress* sequences;
    u32* sampled_tokens;
    const Drawn* tests;
    u32 size, stride, parts;

    DEVICE Row row() const { return {logits + (u64)blockIdx.x * stride, size}; }
    DEVICE float* copy() const { return copies + (u64)blockIdx.x * stride; }
    DEVICE Survey& survey() const { return surveys[blockIdx.x]; }
};

// A row's request as it stands in this step.
struct RowRequest : Request {
    // The draft for the ratio test, or null.
    const Drawn* test;
    // The tokens that the host's adjustments do not know of.
    const u32* earlier;

    // The whole block calls this once, and with it takes its turn.
    static DEVICE const RowRequest& load(const Sampler& sampler) {
        __shared__ RowRequest request;
        admit_next_kernel();
        if (threadIdx.x < sizeof(Request) / 4) ((u32*)&request)[threadIdx.x] = ((const u32*)&sampler.requests[blockIdx.x])[threadIdx.x];
        __syncthreads();
        await_earlier_kernels();
        if (threadIdx.x == 0) request.test = request.draft == NONE ? nullptr : (const Drawn*)(sampler.lists + request.draft);
        if (threadIdx.x == 0 && request.sequence_id != NONE) {
            const SequenceProgress sequence = sampler.sequences[request.sequence_id];
            const Drawn* test = sampler.tests + blockIdx.x;
            if (request.ahead + 1 < sequence.rows && test->token < sampler.size) request.test = test;
            // From here on it counts the tokens of the earlier steps too.
            request.ahead += sequence.accepted;
            request.position += request.ahead;
            request.earlier = sequence.tokens;
        }
        __syncthreads();
        return request;
    }

    // How many of the earlier tokens are to be penalized.
    DEVICE u32 penalized() const { return repetition == 1 && frequency == 0 && presence == 0 ? 0 : ahead; }
    DEVICE bool is_adjusted() const { return forced == NONE && (adjustments > 0 || mask != NONE || penalized() > 0); }
};
