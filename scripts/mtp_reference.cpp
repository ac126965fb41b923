// Decodes greedily with llama.cpp, and before each step has llama.cpp's own `draft-mtp` driver draft from the last token.
//
// It takes llama.cpp's arguments, and the prompt's token ids on stdin. For each draft it prints a line with the target's
// logits that gave the anchor, and then a line with the head's logits for each drafted token. See make_mtp_fixtures.py.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <iterator>
#include <string>

#include "arg.h"
#include "common.h"
#include "speculative.h"

static bool is_drafting = false;

static void print(const char * label, const float * logits, int count) {
    printf("%s", label);
    for (int token = 0; token < count; token++) printf(" %.7g", logits[token]);
    printf("\n");
}

// llama.cpp scales the target's DeltaNet queries and keys with the model's epsilon, where transformers has 1e-6. In
// published models the two are equal, but the fixtures' epsilon is large on purpose.
static void use_published_epsilon(ggml_tensor * node) {
    if (node->op != GGML_OP_RMS_NORM) return;
    const std::string input = node->src[0]->name;
    if (input.rfind("q_conv", 0) != 0 && input.rfind("k_conv", 0) != 0) return;
    const float epsilon = 1e-6f / node->ne[0];
    memcpy(node->op_params, &epsilon, sizeof epsilon);
}

// The driver returns only tokens, so the logits are taken from its graphs.
static bool print_head_logits(ggml_tensor * tensor, bool is_asking, void *) {
    use_published_epsilon(tensor);
    if (is_asking) return is_drafting && strcmp(tensor->name, "result_output") == 0;
    print("head", (const float *) tensor->data, tensor->ne[0]);
    return true;
}

int main(int argc, char ** argv) {
    common_params params;
    GGML_ASSERT(common_params_parse(argc, argv, params, LLAMA_EXAMPLE_SPECULATIVE));
    params.cb_eval = print_head_logits;
    llama_backend_init();
    auto target = common_init_from_params(params);
    common_params head_params = common_base_params_to_speculative(params);
    auto head = common_speculative_init_from_params(head_params, target->model(), target->context());
    params.speculative.draft.ctx_tgt = target->context();
    params.speculative.draft.ctx_dft = head->context();
    common_speculative_ptr driver(common_speculative_init(params.speculative, 1));
    const int vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(target->model()));

    llama_tokens text, pending(std::istream_iterator<llama_token>(std::cin), {});
    for (int step = 0; step < params.n_predict; step++) {
        common_batch batch(target->context());
        for (const llama_token & token : pending) {
            batch.add(token, text.size(), 0, &token == &pending.back());
            text.push_back(token);
        }
        GGML_ASSERT(llama_process(target->context(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0);
        GGML_ASSERT(common_speculative_process(driver.get(), batch));
        const float * logits = llama_get_logits_ith(target->context(), -1);
        print("target", logits, vocab_size);
        pending = {llama_token(std::max_element(logits, logits + vocab_size) - logits)};

        llama_tokens draft;
        common_speculative_get_draft_params(driver.get(), 0) = {true, -1, llama_pos(text.size()), pending[0], &text, &draft};
        is_drafting = true;
        common_speculative_draft(driver.get());
        is_drafting = false;
        llama_memory_seq_rm(llama_get_memory(head->context()), 0, text.size(), -1);
    }
}
