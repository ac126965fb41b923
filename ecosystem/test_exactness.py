"""A reply depends on its request alone: not on its neighbours, and not on the cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest

TOPICS = ["tides", "the smell of rain on dry earth", "why bread rises", "a chess opening that beginners should avoid"]
TASKS = ["Explain {}.", "Write a poem about {}.", "List three facts about {}.", "Joke about {}.", "{}? Tell a child."]
PROMPTS = [task.format(topic) for task in TASKS for topic in TOPICS]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_p": 0.95, "seed": 42}], ids=["greedy", "seeded"])
def test_twenty_prompts_give_the_same_bits_alone_and_eight_at_once_cold_and_cached(smol, sampling):
    def ask(prompt, salt):
        messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": prompt}]
        options = {"max_tokens": 12, "logprobs": True, "top_logprobs": 5, "extra_body": {"cache_salt": salt}}
        return smol.chat(messages, **options, **sampling)

    def ask_all(at_once, cached):
        # A salt of its own keeps a cold prompt from finding even the template's first tokens.
        salts = [f"{sampling} {at_once} {prompt}" for prompt in PROMPTS]
        with ThreadPoolExecutor(at_once) as pool:
            replies = list(pool.map(ask, PROMPTS, salts))
        for usage in (reply.usage for reply in replies):
            assert usage.prompt_tokens_details.cached_tokens == (usage.prompt_tokens - 1 if cached else 0)
        return [reply.choices[0] for reply in replies]

    expected = ask_all(1, cached=False)
    assert len({choice.logprobs.content[0].logprob for choice in expected}) == 20
    assert ask_all(1, cached=True) == expected
    assert ask_all(8, cached=False) == expected
    assert ask_all(8, cached=True) == expected
