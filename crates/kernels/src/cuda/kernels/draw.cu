// Steps 4 to 6 of sampling.rs.
//
// The blocks of a row's parts fill a histogram of its scores, which shows the bin in which top-k or top-p cuts. They then
// draw among the tokens that are sure to be kept, and put those in doubt on a shortlist, which one block cuts exactly.
// Where the shortlist overflows, or a draft is to be tested, that block goes through the whole row.

// Tokens with lower scores have no weight, and cannot be drawn.
constexpr float LEAST_SCORE = -28.0f;
static_assert(LEAST_SCORE < -NOISE_RANGE);

// A row after step 2, and how to draw from it.
struct Draw {
    const RowRequest& request;
    Survey& survey;
    Row row;
    // The best token before step 2, and after it.
    u64 first_raw, first;

    DEVICE Draw(const Sampler& sampler)
        : request(RowRequest::load(sampler)), survey(sampler.survey()), row(sampler.row()), first_raw(survey.first(sampler.parts)), first(first_raw) {
        if (request.is_adjusted()) row.logits = sampler.copy(), first = survey.first_adjusted;
    }

    DEVICE bool is_random() const {
        return request.forced == NONE && request.temperature != 0 && logit_of(first_raw) != INFINITY && logit_of(first) != -INFINITY;
    }
    DEVICE bool has_top_k() const { return request.top_k > 0 && request.top_k < row.size; }
    DEVICE bool has_top_p() const { return request.top_p < 1.0f; }
    DEVICE bool has_cut() const { return has_top_k() || has_top_p(); }

    DEVICE float score(float logit) const { return (logit - logit_of(first)) / request.temperature; }
    // It never falls as the rank rises.
    static DEVICE u32 bin_of(float z) { return z >= LEAST_SCORE ? (u32)(z * ((THREADS - 1) / LEAST_SCORE)) : NONE; }
    DEVICE bool may_win(float z, u32 token) const {
        return z > -NOISE_RANGE && !(request.min_p > 0 && token != (u32)first && expf(z) < request.min_p);
    }

    // The bin in which the first cut lies, what the bins before it hold, and what must be reached.
    struct CutBin {
        u32 index;
        u64 before;
        double goal;
    };

    DEVICE CutBin cut_bin() const {
        const u64 own = survey.histogram[threadIdx.x], reached = running_sum(own);
        const double goal = has_top_k() ? (double)request.top_k : (double)request.top_p * (double)block_sum(own);
        const u32 index = block_min(own && (double)reached >= goal ? threadIdx.x : THREADS - 1);
        return {index, block_sum(threadIdx.x < index ? own : 0), goal};
    }

    // Step 5, among tokens from the first to `last` that include all that it keeps. Returns the last rank that stays.
    template <class Tokens> DEVICE u64 last_kept(const Tokens& tokens, u64 last) const {
        if (has_top_k()) last = cut_after(tokens, first, last, request.top_k);
        if (!has_top_p()) return last;
        return cut(tokens, first, last, 0, [&](float logit) { return weight(score(logit)); },
                   [&](u64 total) { return (double)request.top_p * (double)total; });
    }

    // One thread's part of step 6.
    struct Race {
        const Request& request;
        u64 winner;
        u32 run = NONE;
        uint4 noise = {};

        DEVICE void enter(float z, u32 token) {
            if (run != token / 4) run = token / 4, noise = philox(request.seed, {run, request.position, request.choice, 0});
            winner = min(winner, rank_of(z + gumbel(noise, token), token));
        }
    };

    // The first token wins only if nothing enters.
    DEVICE Race race() const { return {request, first | LAST_RANK << 32}; }

    DEVICE u32 from_shortlist(u32 parts) const {
        Race race = this->race();
        race.winner = survey.winners[min(threadIdx.x, parts - 1)];
        if (!has_cut()) return block_min(race.winner);
        const Shortlist list = {survey.shortlist, (u32)survey.shortlisted};
        u64 last = list.end(LAST_RANK);
        if (has_top_k()) {
            last = last_kept(list, last);
        } else {
            const CutBin bin = cut_bin();
            last = cut(list, list.end(0), last, bin.before, [&](float logit) { return weight(score(logit)); }, [&](u64) { return bin.goal; });
        }
        list.each([&](float logit, u32 token) {
            if (rank_of(logit, token) <= last && may_win(score(logit), token)) race.enter(score(logit), token);
        });
        return block_min(race.winner);
    }

    // Makes the ratio test first, if there is a draft.
    DEVICE u32 from_whole_row() const {
        const u64 last = last_kept(row, LAST_RANK);
        auto is_kept = [&](float logit, u32 token) { return rank_of(logit, token) <= last && may_win(score(logit), token); };
        __shared__ Drawn draft;
        double total = 0;
        if (request.test) {
            if (threadIdx.x < sizeof(Drawn) / 4) ((u32*)&draft)[threadIdx.x] = ((const u32*)request.test)[threadIdx.x];
            u64 own = 0;
            row.each<2>([&](float logit, u32 token) { own += is_kept(logit, token) ? weight(score(logit)) : 0; });
            total = block_sum(own);
            const float logit = row.logits[draft.token];
            const double p = is_kept(logit, draft.token) ? weight(score(logit)) / total : 0;
            const double uniform = (philox(request.seed, {0, request.position, request.choice, 1}).x + 0.5) * 0x1p-32;
            if (uniform * draft.probability(draft.token) < p) return draft.token;
        }

        Race race = this->race();
        row.each<2>([&](float logit, u32 token) {
            if (!is_kept(logit, token)) return;
            float z = score(logit);
            const double q = request.test ? draft.probability(token) : 0;
            if (q > 0) z += logf((float)fmax(1 - q / (weight(z) / total), 0.0));
            if (z != -INFINITY) race.enter(z, token);
        });
        return block_min(race.winner);
    }

    DEVICE u32 token(u32 parts) const {
        return request.test || survey.shortlisted > MAX_SHORTLIST ? from_whole_row() : from_shortlist(parts);
    }
};

// The histogram counts tokens if there is a top-k, and otherwise sums their weights.
KERNEL __launch_bounds__(THREADS) bin_parts(const __grid_constant__ Sampler sampler) {
    __shared__ Bins bins;
    bins.clear();
    const Draw draw(sampler);
    if (!draw.is_random() || draw.request.test || !draw.has_cut()) return;
    const bool counts = draw.has_top_k();
    draw.row.part().each<2>([&](float logit, u32) {
        const float z = draw.score(logit);
        if (Draw::bin_of(z) != NONE) bins.add(Draw::bin_of(z), counts ? 1 : weight(z));
    });
    __syncthreads();
    if (bins.own()) atomicAdd(&draw.survey.histogram[threadIdx.x], bins.own());
}

KERNEL __launch_bounds__(THREADS) draw_parts(const __grid_constant__ Sampler sampler) {
    const Draw draw(sampler);
    if (!draw.is_random() || draw.request.test) return;
    // The bins before the first of these are sure to be kept, and those from the second on are sure to be cut.
    u32 first_in_doubt = THREADS, first_cut = THREADS;
    if (draw.has_cut()) {
        first_cut = draw.cut_bin().index + 1;
        // A top-p may cut anywhere within the top-k.
        first_in_doubt = draw.has_top_k() ? 0 : first_cut - 1;
    }
    Draw::Race race = draw.race();
    draw.row.part().each<2>([&](float logit, u32 token) {
        const float z = draw.score(logit);
        const u32 bin = Draw::bin_of(z);
        if (bin < first_in_doubt) {
            if (draw.may_win(z, token)) race.enter(z, token);
        } else if (bin < first_cut) {
            const u64 place = atomicAdd(&draw.survey.shortlisted, 1);
            if (place < MAX_SHORTLIST) draw.survey.shortlist[place] = rank_of(logit, token);
        }
    });
    const u64 winner = block_min(race.winner);
    if (threadIdx.x == 0) draw.survey.winners[blockIdx.y] = winner;
}
