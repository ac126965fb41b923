"""Agents' SDKs run a tool loop on a trained model, and each turn reads only what is new."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from functools import wraps
from itertools import pairwise
from typing import Any

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from conftest import Launcher
from harness.messages import prompt_tokens
from harness.server import WAIT_SECONDS, Server
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

MODEL = "ibm-granite/granite-4.0-350m"
# The second call needs the result of the first.
TASK = "What is the weather in the city where the user Alice lives?"
MAX_TURNS = 5
MAX_TOKENS = 60


@dataclass
class Run:
    """One tool loop: its server, its tools, and what happened."""

    url: str
    stream: bool
    # With a salt of its own, a loop finds in the cache only what its own turns left there.
    extra_body: dict[str, Any]
    calls: list[tuple[str, str]] = field(default_factory=list)
    # For each turn, the tokens of the prompt, those of them that were cached, and those of the reply.
    turns: list[tuple[int, int, int]] = field(default_factory=list)

    def tools(self) -> list[Callable[..., str]]:
        def get_user_city(user: str) -> str:
            """Get the city in which a user lives."""
            self.calls.append(("get_user_city", user))
            return "Lisbon"

        def get_weather(city: str) -> str:
            """Get the weather in a city."""
            self.calls.append(("get_weather", city))
            return "17 degrees"

        return [get_user_city, get_weather]

    def functions(self) -> list[dict[str, Any]]:
        """The tools, for a client that does not describe them by itself."""
        return [
            {"name": tool.__name__, "description": tool.__doc__, "parameters": string_parameter(parameter)}
            for tool, parameter in zip(self.tools(), ["user", "city"], strict=True)
        ]

    def call(self, name: str, arguments: str) -> str:
        return {tool.__name__: tool for tool in self.tools()}[name](**json.loads(arguments))

    def client(self, sdk: Any, path: str = "") -> Any:
        kind = sdk.AsyncOpenAI if sdk is openai else sdk.AsyncAnthropic
        http = sdk.DefaultAsyncHttpxClient(trust_env=False)
        return kind(base_url=self.url + path, api_key="unused", max_retries=0, timeout=WAIT_SECONDS, http_client=http)


def string_parameter(name: str) -> dict[str, Any]:
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}


async def openai_chat(run: Run) -> str:
    completions, messages = run.client(openai, "/v1").chat.completions, [{"role": "user", "content": TASK}]
    tools = [{"type": "function", "function": function} for function in run.functions()]
    options = {"model": MODEL, "tools": tools, "max_tokens": MAX_TOKENS, "extra_body": run.extra_body}
    for _ in range(MAX_TURNS):
        if run.stream:
            async with completions.stream(
                messages=messages, stream_options={"include_usage": True}, **options
            ) as stream:
                reply = await stream.get_final_completion()
        else:
            reply = await completions.create(messages=messages, **options)
        usage, message = reply.usage, reply.choices[0].message
        run.turns.append((usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens))
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            result = run.call(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


async def openai_responses(run: Run) -> str:
    responses, items = run.client(openai, "/v1").responses, [{"role": "user", "content": TASK}]
    tools = [{"type": "function", **function} for function in run.functions()]
    options = {"model": MODEL, "tools": tools, "max_output_tokens": MAX_TOKENS, "extra_body": run.extra_body}
    for _ in range(MAX_TURNS):
        if run.stream:
            async with responses.stream(input=items, **options) as stream:
                reply = await stream.get_final_response()
        else:
            reply = await responses.create(input=items, **options)
        run.turns.append(responses_turn(reply.usage))
        if not (calls := [item for item in reply.output if item.type == "function_call"]):
            break
        items += reply.output
        for call in calls:
            result = run.call(call.name, call.arguments)
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return reply.output_text


def responses_turn(usage: Any) -> tuple[int, int, int]:
    return usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens


async def anthropic_tool_runner(run: Run) -> str:
    def as_tool(function: Callable[..., str]) -> Any:
        @wraps(function)
        async def call(**arguments: str) -> str:
            return function(**arguments)

        return anthropic.beta_async_tool(call)

    runner = run.client(anthropic).beta.messages.tool_runner(
        model=MODEL,
        messages=[{"role": "user", "content": TASK}],
        tools=[as_tool(function) for function in run.tools()],
        max_tokens=MAX_TOKENS,
        max_iterations=MAX_TURNS,
        stream=run.stream,
        extra_body=run.extra_body,
    )
    async for turn in runner:
        reply = await turn.get_final_message() if run.stream else turn
        run.turns.append((prompt_tokens(reply.usage), reply.usage.cache_read_input_tokens, reply.usage.output_tokens))
    return reply.content[0].text


async def openai_agents(run: Run) -> str:
    agent = agents.Agent(
        name="assistant",
        model=agents.OpenAIResponsesModel(MODEL, run.client(openai, "/v1")),
        model_settings=agents.ModelSettings(max_tokens=MAX_TOKENS, extra_body=run.extra_body),
        tools=[agents.function_tool(tool) for tool in run.tools()],
    )
    if run.stream:
        result = agents.Runner.run_streamed(agent, TASK, max_turns=MAX_TURNS)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, TASK, max_turns=MAX_TURNS)
    run.turns += [responses_turn(response.usage) for response in result.raw_responses]
    return result.final_output


async def pydantic_agent(run: Run, model: Any) -> str:
    settings = {"max_tokens": MAX_TOKENS, "extra_body": run.extra_body}
    agent = pydantic_ai.Agent(model, tools=run.tools(), model_settings=settings)
    limits = pydantic_ai.UsageLimits(request_limit=MAX_TURNS)
    if run.stream:
        async with agent.run_stream(TASK, usage_limits=limits) as result:
            answer = await result.get_output()
    else:
        result = await agent.run(TASK, usage_limits=limits)
        answer = result.output
    usages = [message.usage for message in result.all_messages() if message.kind == "response"]
    run.turns += [(usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) for usage in usages]
    return answer


async def pydantic_ai_chat(run: Run) -> str:
    provider = OpenAIProvider(openai_client=run.client(openai, "/v1"))
    return await pydantic_agent(run, OpenAIChatModel(MODEL, provider=provider))


async def pydantic_ai_responses(run: Run) -> str:
    provider = OpenAIProvider(openai_client=run.client(openai, "/v1"))
    return await pydantic_agent(run, OpenAIResponsesModel(MODEL, provider=provider))


async def pydantic_ai_messages(run: Run) -> str:
    # Under the SDK's own API version, pydantic-ai drops `temperature`.
    client = run.client(anthropic).with_options(default_headers={"anthropic-version": "2023-06-01"})
    provider = AnthropicProvider(anthropic_client=client)
    return await pydantic_agent(run, AnthropicModel(MODEL, provider=provider))


LOOPS = [
    openai_chat,
    openai_responses,
    anthropic_tool_runner,
    openai_agents,
    pydantic_ai_chat,
    pydantic_ai_responses,
    pydantic_ai_messages,
]


@pytest.fixture(scope="module")
def granite(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    with Launcher(tmp_path_factory) as launch:
        yield launch(MODEL)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_tool_loop_finds_the_answer_and_reads_each_turn_once(
    granite: Server, loop: Callable[[Run], Coroutine[Any, Any, str]], stream: bool
) -> None:
    run = Run(granite.url, stream, {"temperature": 0, "cache_salt": f"{loop.__name__} {stream}"})
    answer = asyncio.run(loop(run))
    assert run.calls == [("get_user_city", "Alice"), ("get_weather", "Lisbon")]
    assert "17" in answer and len(run.turns) == 3
    for (prompt, _, reply), (_, cached, _) in pairwise(run.turns):
        # A reply's last token is sampled, but never computed.
        assert cached == prompt + reply - 1, run.turns


def test_one_conversation_has_the_same_prompt_and_reply_through_all_three_apis(granite: Server) -> None:
    system, question, reminder = "You report the weather.", "How warm is it in Zürich and in 東京?", "Use one sentence."
    function = {"name": "get_weather", "description": "Get the weather.", "parameters": string_parameter("city")}
    calls = [("call_1", {"city": "Zürich"}, "17 °C"), ("call_2", {"city": "東京"}, "23 °C")]
    chat_calls = [
        {
            "id": id,
            "type": "function",
            "function": {"name": "get_weather", "arguments": json.dumps(input, ensure_ascii=False)},
        }
        for id, input, _ in calls
    ]
    user, later_system = {"role": "user", "content": question}, {"role": "system", "content": reminder}

    def through_chat(extra_body: dict[str, Any]) -> tuple[str, tuple[int, int, int]]:
        messages = [
            {"role": "system", "content": system},
            user,
            {"role": "assistant", "content": "I will look.", "tool_calls": chat_calls},
            *({"role": "tool", "tool_call_id": id, "content": result} for id, _, result in calls),
            later_system,
        ]
        tools = [{"type": "function", "function": function}]
        reply = granite.chat(messages, tools=tools, max_tokens=MAX_TOKENS, extra_body=extra_body)
        usage = reply.usage
        turn = (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens)
        return reply.choices[0].message.content, turn

    def through_responses(extra_body: dict[str, Any]) -> tuple[str, tuple[int, int, int]]:
        items = [
            user,
            {"role": "assistant", "content": "I will look."},
            *({"type": "function_call", "call_id": call["id"], **call["function"]} for call in chat_calls),
            *({"type": "function_call_output", "call_id": id, "output": result} for id, _, result in calls),
            later_system,
        ]
        reply = granite.client.responses.create(
            model=MODEL,
            instructions=system,
            input=items,
            tools=[{"type": "function", **function}],
            max_output_tokens=MAX_TOKENS,
            extra_body=extra_body,
        )
        return reply.output_text, responses_turn(reply.usage)

    def through_messages(extra_body: dict[str, Any]) -> tuple[str, tuple[int, int, int]]:
        uses = [{"type": "tool_use", "id": id, "name": "get_weather", "input": input} for id, input, _ in calls]
        results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id, _, result in calls]
        messages = [
            user,
            {"role": "assistant", "content": [{"type": "text", "text": "I will look."}, *uses]},
            {"role": "user", "content": results},
            later_system,
        ]
        tool = {"name": "get_weather", "description": function["description"], "input_schema": function["parameters"]}
        reply = granite.anthropic.messages.create(
            model=MODEL, system=system, messages=messages, tools=[tool], max_tokens=MAX_TOKENS, extra_body=extra_body
        )
        usage = reply.usage
        return reply.content[0].text, (prompt_tokens(usage), usage.cache_read_input_tokens, usage.output_tokens)

    settings = {"temperature": 0, "cache_salt": "three APIs"}
    answer, (prompt, cached, reply) = through_chat(settings)
    assert cached == 0 and "17" in answer and "23" in answer
    # The cache is keyed by tokens, so it has all of a prompt but the last token only if they are the same tokens.
    assert through_responses(settings) == through_messages(settings) == (answer, (prompt, prompt - 1, reply))
