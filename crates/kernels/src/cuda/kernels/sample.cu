// The steps of sampling.rs. Several blocks share each pass over a row, `blockIdx.y` being the part, and one block finishes.

// Also readies the row's survey and its copy for the later kernels.
KERNEL __launch_bounds__(THREADS) rank_parts(const __grid_constant__ Sampler sampler) {
    take_turn();
    const Row part = sampler.row().part();
    Survey& survey = sampler.survey();
    if (blockIdx.y == 0) survey.histogram[threadIdx.x] = 0;
    if (blockIdx.y == 0 && threadIdx.x == 0) survey.shortlisted = 0;
    if (sampler.copies) part.each([&](float logit, u32 token) { sampler.copy()[token] = logit; });
    const u64 first = part.first();
    if (threadIdx.x == 0) survey.firsts[blockIdx.y] = first;
}

KERNEL __launch_bounds__(THREADS) weigh_parts(const __grid_constant__ Sampler sampler) {
    take_turn();
    const float best = logit_of(sampler.survey().first(sampler.parts));
    u64 total = 0;
    sampler.row().part().each([&](float logit, u32) { total += weight(logit - best); });
    total = block_sum(total);
    if (threadIdx.x == 0) sampler.survey().weights[blockIdx.y] = total;
}

// Step 2, on the row's copy.
KERNEL __launch_bounds__(THREADS) adjust(const __grid_constant__ Sampler sampler) {
    __shared__ Adjustment recent[MAX_SEQUENCE_ROWS];
    const RowRequest& request = RowRequest::load(sampler);
    if (!request.is_adjusted()) return;
    const Row row = sampler.row();
    const u32 *lists = sampler.lists, count = request.penalized();
    float* copy = sampler.copy();
    auto apply = [&](Adjustment a) {
        float logit = row.logits[checked(a.token, row.size)];
        copy[a.token] = fminf((logit > 0 ? logit / a.penalty : logit * a.penalty) + a.bias, 0x1.fffffep127f);
    };
    if (threadIdx.x < count) recent[threadIdx.x] = {request.earlier[threadIdx.x], 1, 0, 0};
    __syncthreads();
    for (u32 i = threadIdx.x; i < request.adjustments; i += THREADS) {
        Adjustment a = ((const Adjustment*)(lists + request.first_adjustment))[i];
        apply(a);
        for (u32 j = 0; j < count; j++) {
            if (recent[j].token == a.token) recent[j].bias = a.bias, recent[j].generated = a.generated;
        }
    }
    __syncthreads();
    if (threadIdx.x < count) {
        Adjustment a = recent[threadIdx.x];
        a.penalty = request.repetition;
        for (u32 j = 0; j < count; j++) {
            if (recent[j].token != a.token) continue;
            a.bias -= a.generated ? request.frequency : request.frequency + request.presence;
            a.generated = 1;
        }
        apply(a);
    }
    __syncthreads();
    // Each lane fetches one word of the mask, and the warp applies the 32 in turn.
    const u32 lane = threadIdx.x % 32;
    for (u32 word = threadIdx.x - lane; request.mask != NONE && 32 * word < row.size; word += THREADS) {
        u32 own = 32 * (word + lane) < row.size ? lists[request.mask + word + lane] : 0;
        for (u32 i = 0; i < 32; i++) {
            u32 token = 32 * (word + i) + lane, allowed = __shfl_sync(WHOLE_WARP, own, i) >> lane & 1;
            if (token < row.size && !allowed) copy[token] = -INFINITY;
        }
    }
    __syncthreads();
    const u64 first = Row{copy, row.size}.first();
    if (threadIdx.x == 0) sampler.survey().first_adjusted = first;
}

DEVICE void report_logprobs(Row row, u64 first, u64 total, u32 token, u32 count, Outcome& outcome) {
    __shared__ u64 top[MAX_TOP_LOGPROBS];
    __shared__ u32 listed;
    if (threadIdx.x == 0) listed = 0;
    const double log_total = logit_of(first) + log(total * 0x1p-40);
    if (threadIdx.x == 0) outcome.logprob = row.logits[token] - log_total, outcome.listed = count;
    if (count == 0) return;

    const u64 last = cut_after(row, first, LAST_RANK, count);
    row.each([&](float logit, u32 token) {
        if (rank_of(logit, token) <= last) top[atomicAdd(&listed, 1)] = rank_of(logit, token);
    });
    __syncthreads();
    if (threadIdx.x < listed) {
        u32 place = 0;
        for (u32 i = 0; i < listed; i++) place += top[i] < top[threadIdx.x];
        outcome.top_tokens[place] = (u32)top[threadIdx.x];
        outcome.top_logprobs[place] = logit_of(top[threadIdx.x]) - log_total;
    }
}

// Records this row's sampled token. The last of the sequence's rows to do so takes those that are accepted.
DEVICE void advance(SequenceProgress& sequence, u32 token, u32* sampled_tokens, Outcome* outcomes) {
    sampled_tokens[blockIdx.x] = token;
    __threadfence();
    // The count wraps to zero, ready for the next step.
    if (atomicInc(&sequence.rows_done, sequence.rows - 1) != sequence.rows - 1) return;
    __threadfence();
    const u32 rows = sequence.rows, first_row = sequence.first_row;
    u32 *draft = sequence.tokens + sequence.accepted, counted = 0;
    do token = __ldcg(sampled_tokens + first_row + counted++);
    while (counted < rows && draft[counted - 1] == token);
    sequence.last = draft[counted - 1] = token;
    sequence.accepted += counted, sequence.lag += rows - counted;
    outcomes[first_row].counted = counted;
}

KERNEL __launch_bounds__(THREADS) sample(const __grid_constant__ Sampler sampler) {
    const Draw draw(sampler);
    const RowRequest& request = draw.request;
    Outcome& outcome = sampler.outcomes[blockIdx.x];
    u32 token = request.forced;
    if (logit_of(draw.first_raw) == INFINITY) token = NOT_FINITE;
    else if (draw.is_random()) token = draw.token(sampler.parts);
    else if (token == NONE) token = logit_of(draw.first) == -INFINITY ? NOTHING_ALLOWED : (u32)draw.first;

    const bool is_token = token < sampler.size;
    if (threadIdx.x == 0) outcome.token = token;
    if (threadIdx.x == 0 && request.sequence_id != NONE) {
        advance(sampler.sequences[request.sequence_id], is_token ? token : 0, sampler.sampled_tokens, sampler.outcomes);
    }
    if (is_token && request.logprobs != NONE) {
        report_logprobs(sampler.row(), draw.first_raw, draw.survey.total(sampler.parts), token, min(request.logprobs, sampler.size), outcome);
    }
}
