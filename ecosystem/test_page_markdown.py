"""Markdown in the page's replies. What a model writes must not run, load anything, or freeze the page."""

from playwright.sync_api import expect

pytest_plugins = ["harness.browser"]

REPLY = """## Leave

You get **27 days**, see [the rules](https://example.com/rules).

1. Ask your `lead`
   - two weeks before
2. Go

| kind | days |
|---|--:|
| paid | 27 |

> Quoted

---

```html
<script>alert(1)</script>
```
"""
HOSTILE = """<script>alert(1)</script> <iframe src="https://example.com/frame"></iframe>
<link rel="prefetch" href="https://example.com/early"> <img src=x onerror=alert(1)>
![pixel](https://example.com/pixel.png?secret) [run](javascript:alert(1)) [RUN](JaVaScRiPt:alert(1))
[data](data:text/html,x) [here](/v1/contexts) [there](//example.com) [mail](mailto:a@example.com)
"""
# Links are reduced to their addresses, so that the cases stay short.
RENDER = """async texts => {
    const { markdown } = await import("./page/markdown.js");
    return texts.map(text => {
        const parent = document.createElement("div");
        parent.append(...markdown(text));
        return parent.innerHTML.replace(/ title="[^"]*" target="_blank" rel="noopener noreferrer"/g, "");
    });
}"""
TIME = """async texts => {
    const { markdown } = await import("./page/markdown.js");
    return texts.map(text => {
        const start = performance.now();
        markdown(text);
        return (performance.now() - start) / 1000;
    });
}"""
CASES = {
    "One\ntwo\r\n\r\nthree": "<p>One\ntwo</p><p>three</p>",
    "# A #\n### C#\n#tag": "<h3>A</h3><h5>C#</h5><p>#tag</p>",
    "Title\n===": "<h3>Title</h3>",
    "*a* _b_ **c** __d__ ~~e~~": "<p><em>a</em> <em>b</em> <strong>c</strong> <strong>d</strong> <del>e</del></p>",
    "***a*** **b *c***": "<p><em><strong>a</strong></em> <strong>b <em>c</em></strong></p>",
    "**Note:**text": "<p><strong>Note:</strong>text</p>",
    "snake_case_name, 2*3*4, a * b, ~5, \\*x\\*": "<p>snake_case_name, 2*3*4, a * b, ~5, *x*</p>",
    "`*a*` `` b`c ``": "<p><code>*a*</code> <code>b`c</code></p>",
    "[**a**](http://e.test/A_(b))": '<p><a href="http://e.test/A_(b)"><strong>a</strong></a></p>',
    "(http://e.test/a_b_c).": '<p>(<a href="http://e.test/a_b_c">http://e.test/a_b_c</a>).</p>',
    "[http://a.test](http://b.test)": '<p><a href="http://b.test/">http://a.test</a></p>',
    "a[0](x) [1]": "<p>a[0](x) [1]</p>",
    "- a\n    - b\n- c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n\n4. b\nEnd": '<ol start="3"><li><p>a</p></li><li><p>b</p></li></ol><p>End</p>',
    "- a\n  ```\n  x\n\n   y\n  ```": "<ul><li><p>a</p><pre><code>x\n\n y</code></pre></li></ul>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "* * *": "<hr>",
    "    x\n\ny": "<pre><code>x</code></pre><p>y</p>",
    "````\n```\n````": "<pre><code>```</code></pre>",
    "27.": "<p>27.</p>",
    # Replies that are still streaming.
    "**bo": "<p>**bo</p>",
    "a `b": "<p>a `b</p>",
    "[a](http://e.te": '<p>[a](<a href="http://e.te/">http://e.te</a></p>',
    "```py\n# x": "<pre><code># x</code></pre>",
    "a\n-": "<p>a\n-</p>",
}


def test_a_streamed_reply_is_shown_as_markdown(visit, launch):
    pieces = [REPLY[start : start + 9] for start in range(0, len(REPLY), 9)]
    tab = visit(launch.scripted(script=pieces), permissions=["clipboard-read", "clipboard-write"])
    tab.ask("How?")
    for selector, text in {
        "h4": "Leave",
        "strong": "27 days",
        "a[href='https://example.com/rules']": "the rules",
        "ol > li code": "lead",
        "ol ul > li": "two weeks before",
        "td:last-child": "27",
        "blockquote": "Quoted",
        "hr": "",
        "pre": "<script>alert(1)</script>",
    }.items():
        expect(tab(f".answer {selector}")).to_have_text(text)
    expect(tab(".answer > *")).to_have_count(7)
    expect(tab(".answer td:last-child")).to_have_css("text-align", "right")
    tab.button("Copy the reply").click()
    expect(tab.button("Copy the reply")).to_have_text("Copied")
    assert tab.page.evaluate("navigator.clipboard.readText()").strip() == REPLY.strip()


def test_a_hostile_reply_stays_text_and_loads_nothing(visit, launch):
    tab = visit(launch.scripted(script=[HOSTILE]))
    answer = tab.ask("Well?")["answer"]
    assert all(text in answer for text in ["<script>alert(1)</script>", "<img src=x", "[run](javascript:alert(1))"])
    assert set(tab(".answer *").evaluate_all("nodes => nodes.map(node => node.localName)")) == {"p", "a"}
    links = tab(".answer a").evaluate_all("links => links.map(link => `${link.protocol} ${link.rel}`)")
    assert set(links) == {"https: noopener noreferrer", "mailto: noopener noreferrer"}
    tab.page.get_by_role("link", name="pixel").hover()
    assert tab.dialogs == []


def test_each_construct_gives_its_elements(visit, greeter):
    assert dict(zip(CASES, visit(greeter).page.evaluate(RENDER, list(CASES)), strict=True)) == CASES


def test_no_start_of_a_reply_fails_or_loses_its_last_word(visit, greeter):
    starts = [REPLY[:end] for end in range(len(REPLY))]
    for start, html in zip(starts, visit(greeter).page.evaluate(RENDER, starts), strict=True):
        is_language = start.rpartition("\n")[2].startswith("```")
        assert is_language or not start[-1:].isalpha() or start[-1] in html[-80:]


def test_hostile_text_takes_time_in_proportion_to_its_length(visit, greeter):
    # At this length a search from each mark to the end takes minutes, and one pass takes a fraction of a second.
    length = 200_000
    units = ["*a ", "a* ", "*_", "[", "]", "[a](", "[]((", '[](a "', "`", "\\`", "> ", "- ", " ", "#", "|", "-|", "\n"]
    units += ["<http://", "http://.", "- a\n  ", "a|\n", "\\"]
    texts = [f"{start}{unit * (length // len(unit))}!" for unit in units for start in ["", "# a|\n"]]
    texts += [
        "".join("`" * run + "a" for run in range(1, 600)),
        "\n".join(" " * depth + "- a" for depth in range(600)),
        "*a " * 30_000 + "a* " * 30_000,
        "a|" * 60 + "\n" + "-|" * 60 + "\n|" * 20_000,
    ]
    seconds = visit(greeter).page.evaluate(TIME, texts)
    assert [text[:20] for text, taken in zip(texts, seconds, strict=True) if taken > 5] == []
