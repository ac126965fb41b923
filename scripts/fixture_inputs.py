"""The texts, conversations and templates whose expected results make_fixtures.py records."""

from typing import Any

PASSAGE = (
    "The lighthouse at the end of the harbour wall was built in 1874, after two winters in which eleven ships ran "
    "aground on the same reef. Its first keeper, a retired pilot, climbed the 112 steps every evening with a can of "
    "oil and wrote the weather in a ledger that the town library still holds. The entries are short: wind, tide, "
    "the names of passing boats. Only once does he say more, on the night the lens cracked and his daughter held a "
    "kitchen lamp to the window until dawn.\n\nToday the light is electric, and nobody lives there. A small "
    'computer checks the bulb each hour:\n\n    if lamp.current() < 0.5:\n        alarm("lamp failed")\n\n'
    "Visitors may climb the tower from April to October. A ticket costs €4, and children under six go free. "
    "On a clear day you can see the islands, thirty kilometres to the west."
)

TEXTS = [
    "",
    "Hello, world!",
    " a leading space, and a trailing one ",
    "two  spaces,\ttabs\r\nand\n\n\nline ends",
    "It's 3.14159 or 1,000,000; they'd SHOUT.",
    "naïve café, 東京, Привет, 🦀👩‍🔬",
    "\x00\x7f\xad control characters",
]

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": 'The weather in a <city> & its "suburbs", in °C',
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "default": None}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "now", "description": "The time", "parameters": {}}}


def turn(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def call(name: str, **arguments: Any) -> dict[str, Any]:
    return {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


QUESTION = turn("user", "Is it raining in Zürich?")
FORECAST = call("get_weather", city="Zürich", days=2, threshold=0.5)
RAIN = turn("tool", '{"rain": true}', tool_call_id="call_get_weather")

CONVERSATIONS: dict[str, dict[str, Any]] = {
    "one turn": {"messages": [QUESTION]},
    "system": {"messages": [turn("system", " Answer in French. "), QUESTION]},
    "three turns": {"messages": [QUESTION, turn("assistant", "Yes.\n"), turn("user", "\nAnd in 東京?")]},
    "finished": {"messages": [QUESTION, turn("assistant", "Yes.")], "add_generation_prompt": False},
    "variables": {"messages": [QUESTION], "variables": {"enable_thinking": False, "date_string": "2 May 2031"}},
    "tools": {"messages": [turn("system", "Use the tools."), QUESTION], "tools": [WEATHER, CLOCK]},
    "tool result": {"messages": [QUESTION, turn("assistant", "", tool_calls=[FORECAST]), RAIN], "tools": [WEATHER]},
    "two calls": {
        "messages": [
            QUESTION,
            turn("assistant", "One moment.", reasoning_content="I need both.", tool_calls=[FORECAST, call("now")]),
            RAIN,
            turn("tool", "12:30", tool_call_id="call_now"),
        ],
        "tools": [WEATHER, CLOCK],
    },
    "inline reasoning": {
        "messages": [
            QUESTION,
            turn("assistant", "<think>\nIt often does.\n</think>\n\nProbably."),
            turn("user", "Are you sure?"),
            turn("assistant", "<think>\nI am not.\n</think>\n\nNo."),
        ],
        "add_generation_prompt": False,
    },
}

# Corners of Python's Jinja that published templates rely on. Each is rendered with DIALECT_VARIABLES.
DIALECT_VARIABLES = {
    "data": {"z": [1, 2.5, 1e-7, 1e21, 3.0, None, True], "a": {}, "é": 'it\'s <é🦀>\n"q" \\ \x01\x7f', "e": []},
    "nothing": None,
}
DIALECT = [
    "{{ data | tojson }}",
    "{{ data | tojson(indent=2) }}",
    "{{ data | tojson(ensure_ascii=True, sort_keys=True, separators=(',', ':')) }}",
    "{{ nothing }} {{ true }} {{ 1 / 2 }} {{ 4 / 2 }} {{ 7 // 2 }} [{{ missing }}] {{ nothing | string }}",
    "{{ data.z[:2] }} {{ {'a': 'b', 'c': [none, false]} }} {{ ['x'] | string }}",
    "{{ 'a' is iterable }} {{ nothing is iterable }} {{ missing is iterable }} {{ data is mapping }}",
    "{{ tools is none }} {{ documents is none }} {{ 'z' in data }} {{ data.get('y', 1) }} {{ data.a is defined }}",
    "{% for key, value in data.items() if key != 'a' %}{{ loop.index }}{{ key }}{% endfor %}",
    "{% for n in range(9)[::-1] %}{% if n > 6 %}{% continue %}{% elif n < 4 %}{% break %}{% endif %}{{ n }}{% endfor %}",
    "{{ ' a,b '.strip().split(',') | join('+') }} {{ 'ab'.startswith(('x', 'a')) }} {{ 'a b'.title() }}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | list | last | upper }}",
    "a\r\n  {% if true %}\r\n b\r\n  {% endif %}\r\nc\n",
    "{% generation %}trained{% endgeneration %} {%- generation -%} too {%- endgeneration %}",
    "{{ strftime_now('%d %b %Y') | length }}",
]
