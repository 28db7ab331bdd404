"""A template gives the text that it gives in transformers' Jinja2, or is declined."""

import gzip
import json
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from kvconductor.errors import InvalidInputError, LimitExceededError, NotRenderableError
from kvconductor.rendering import Renderer
from tests.rendering import models

PROMPTS = Path(__file__).with_name("prompts")
RAISES, DECLINED = "<raises>", "<declined>"


def in_jinja2(template, messages, **variables):
    try:
        return render_jinja_template([messages], chat_template=template, **variables)[0][0]
    except Exception:
        return RAISES


def here(renderer, body):
    try:
        return renderer.text(body)
    except InvalidInputError:
        return RAISES
    except NotRenderableError:
        return DECLINED


def test_the_templates_of_trl(small_model, trl_templates):
    # vLLM's own detection made this list.
    takes_parts = set((PROMPTS / "trl-templates-that-take-parts.txt").read_text().split())
    with gzip.open(PROMPTS / "vllm-parts.jsonl.gz") as file:
        lines = [line for line in map(json.loads, file) if line.get("route") == "/v1/chat/completions"]
    plain = {"model", "messages", "tools"}
    bodies = [line["request"] for line in lines if "token_ids" in line and line["request"].keys() <= plain]
    bodies = [body for body in bodies if "developer" not in str(body) and len(body["messages"]) < 10]
    # What a template is given, which the recordings hold to vLLM's.
    given = {}
    for parts, name in ((False, "string"), (True, "openai")):
        echo = Renderer(small_model, "{{ [messages, tools]|tojson }}", chat_template_content_format=name)
        given[parts] = [json.loads(echo.text(body)) for body in bodies]

    assert len(trl_templates) >= 118
    rendered = 0
    for name, template in trl_templates.items():
        renderer = Renderer(small_model, template)
        for number, (body, (messages, tools)) in enumerate(
            zip(bodies, given[name in takes_parts], strict=True)
        ):
            arguments = [{}, {"enable_thinking": False}, {"enable_thinking": True}][number % 3]
            variables = {
                "tools": tools,
                "add_generation_prompt": True,
                "bos_token": "<s>",
                "eos_token": "<|im_end|>",
            }
            text = here(renderer, body | {"chat_template_kwargs": arguments})
            if text != in_jinja2(
                template, messages, **variables, **arguments
            ):  # once more, if midnight came between
                text = here(renderer, body | {"chat_template_kwargs": arguments})
                assert text == in_jinja2(template, messages, **variables, **arguments), (name, body)
            rendered += text != RAISES
    assert rendered > 0.8 * len(bodies) * len(trl_templates)


VALUES = [
    *(None, True, False, 0, 1, -7, 2**70, 1.0, 1e-07, 1e22, -0.0, 2.5, float("inf")),
    *(
        "",
        "a",
        " Two words\x1c",
        'it\'s "x" <\\> \x7f\u200b\xa0é潮\U000e0001\n\nend\r\n',
        "12",
        "ßa-b",
        "items",
    ),
    *([], ["b", "A", "a"], [2, 1.5], [None, [1e16], {"a": "it's"}], [{"k": "b"}, {"k": "a"}, {}]),
    *({}, {"b": 1, "A": {"c": []}}, {"items": "x", "get": 1, "pop": 2, "title": "t", "k": None}),
]
# Each is tried with x as every one of the values, and undefined.
EXPRESSIONS = r"""
x
[x, (x,), (x, x), {'k': x}]
x ~ '|' ~ 1
x + 'a'
'a' + x + 'b'
x + 1
x + [1]
x + x
x - 1
x * 2
x / 2
x // 2
-x
not x
x or 'else'
x and 'then'
'then' if x
x == 1
x != 'a'
x == none
x == missing
x < 2
0 < x <= 1
x >= 'a'
x in 'abc'
'a' in x
x in ['a', 1, none]
x not in {'a': 1}
x[0]
x[-1]
x.0.k
x[1:]
x[::-1]
x[:-1]|length
x.k
x.k.deeper
x['k']
x.items is defined
x['items'] is string
x.pop is defined
x.title is string
{'items': 1}[x] is defined
x.get('k')
x.get('k', 5)
x.items()|list
x.keys()|list
x.values()|list
x.strip()
x.lstrip(' T')
x.rstrip('\n')
x.split()
x.split(' ')
x.split('w', 1)[-1]
x.rsplit(' ', maxsplit=1)
x.splitlines()
x.startswith('a')
x.endswith(('a', '2'))
x.removeprefix('it')
x.replace('a', 'bb')
x.replace('', '-', 2)
x.find('end')
x.count('a')
x.upper()
x.lower()
x.capitalize()
x.title()
x.isdigit()
x.isspace()
', '.join(x)
'{} and {}'.format(x, 1)
'%s!'|format(x)
x|string
x|trim
x|length
x|list
x|first
x|last
x|reverse|list
x|join
x|join(', ', attribute='k')
x|upper
x|lower
x|capitalize
x|title
x|replace('a', 1)
x|indent
x|indent(2, first=true, blank=true)
x|int
x|float
x|abs
x|default('d')
x|default('d', true)
x|e
x|safe + '<'
'"' + x|tojson|safe
(x|safe) ~ '<'
x|tojson
x|tojson(indent=2)
x|tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':'))
{1: x, none: 2}|tojson
x|items|list
x|dictsort
x|dictsort(true, reverse=true)
x|sort
x|sort(attribute='k')
x|unique|list
x|max
x|min
x|select|list
x|reject('string')|list
x|select('in', 'ab')|list
x|map('string')|join('+')
x|map(attribute='k', default='?')|list
x|selectattr('k', 'equalto', 'a')|list
x|rejectattr('k', 'defined')|list|length
'true' if x|select('none') else 'false'
x|select|length
x|select|first
[x is string, x is mapping, x is iterable, x is sequence, x is none, x is defined]
[x is number, x is integer, x is float, x is boolean, x is true, x is false, x is sameas false]
x is callable
x is odd
dict(x, added=1)
range(3)|list + [x]
""".strip().splitlines()
STATEMENTS = [
    "{% for item in x %}{{ loop.index }}/{{ loop.length }}{{ loop.last }}{{ loop.previtem }}"
    "{% else %}no{% endfor %}",
    "{% for item in x if item %}{{ loop.revindex }}{{ item }}{% if loop.index == 2 %}"
    "{% break %}{% endif %}{% endfor %}",
    "{% for key, item in x|items %}{{ key }}={{ item }}{% continue %}!{% endfor %}",
    "{% set seen = 0 %}{% for item in x %}{{ seen }}{% set seen = 1 %}{{ seen }}{% endfor %}{{ seen }}",
    "{% set ns = namespace(items=[]) %}{% for item in x %}"
    "{% set ns.items = ns.items + [item] %}{% endfor %}{{ ns.items }}",
    "{% set once = x|select %}{{ once|list }}{{ once|list }}",
    "{% macro m(a, b=1, c=b) %}[{{ a }}|{{ b }}|{{ c }}]{% endmacro %}{{ m(x) }}{{ m(x, x) }}{{ m(c=x) }}",
    "{% macro a() %}{{ b() }}{{ late }}{% endmacro %}{% macro b() %}{{ x }}{% endmacro %}"
    "{% set late = 2 %}{{ a() }}",
    "{% set text | trim %} {% set x = x ~ 1 %}{{ x }} {% endset %}{{ text }}{{ x }}",
    "{% filter upper %}a{{ x }}{% endfilter %}",
    "{% generation %}{% set x = 1 %}{{ x }}{% endgeneration %}{{ x }} generation",
    "{% set a, b = x %}{{ b }}{{ a }}",
    "  {% if x %}\r\n a\r\n  {#- note #}\n  {%+ endif +%}"
    "\n{{- ' {% endraw %} {' -}} \n {% raw %} {{ {% endraw %}\n\n",
    "{{ 'a\\tb\\u00e9\\x41\\\\/' \"c\" }}{{ 1e-7 }}{{ 1_000 }}{{ none }}{{ True }}{{ 2 ** 3 % 5 }}",
    "{{ strftime_now('%Y %B')|length > 7 }}{{ raise_exception('No') if x == 1 }}",
]


@pytest.mark.parametrize("template", [f"{{{{ {each} }}}}" for each in EXPRESSIONS] + STATEMENTS)
def test_python_values_behave_as_in_python(small_model, template):
    body = models.chat("Hi")
    rendered = 0
    # The arguments of a request lose their nulls, so x comes in a list.
    template = "{% set x = given[0] %}" + template
    renderer = Renderer(small_model, template)
    for given in [[], *([value] for value in VALUES)]:
        text = here(renderer, json.dumps(body | {"chat_template_kwargs": {"given": given}}))
        assert text in (DECLINED, in_jinja2(template, body["messages"], given=given)), given
        rendered += text != DECLINED
    assert rendered >= 2


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("a\n\n{{ 'b'|wordwrap }}", "line 3 .* wordwrap"),
        ("{{ 'b'.zfill(3) }}", "line 1 .* zfill"),
        ("{{ messages[0].items }}", "not plain data"),
        ("{% include 'other' %}", "include"),
        ("\n{% if %}", "line 2 "),
        (r"{{ '\/' }}", "escape"),
    ],
)
def test_what_cannot_be_run_is_declined(small_model, template, cause):
    with pytest.raises(NotRenderableError, match=cause):
        Renderer(small_model, template).render(models.chat("Hi"))


def test_an_integer_beyond_128_bits_matters_only_if_it_is_read(small_model):
    body = json.dumps(models.chat("Hi", seed=10**50, chat_template_kwargs={"x": [10**50]}))
    assert Renderer(small_model, "{{ messages|length }}").text(body) == "1"
    for template in ("{{ x }}", "{{ x|tojson }}", "{{ x[0] }}", "{{ x|first }}"):
        assert here(Renderer(small_model, template), body) == DECLINED


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set ns = namespace(text='ab') %}{% for a in range(99) %}"
        "{% set ns.text = ns.text + ns.text %}{% endfor %}",
        "{% set ns = namespace(all=[1]) %}{% for a in range(99) %}"
        "{% set ns.all = ns.all + ns.all %}{% endfor %}",
        "{% for a in range(99999) %}{{ messages[0].content }}{% endfor %}",
        "{{ messages[0].content|replace('a', messages[0].content) }}",
    ],
)
def test_a_templates_work_is_limited(small_model, template):
    with pytest.raises(LimitExceededError, match="too much work"):
        Renderer(small_model, template).render(models.chat("a" * 100_000))


def test_endless_recursion_ends(small_model):
    with pytest.raises(NotRenderableError):
        Renderer(small_model, "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}").render(models.chat("Hi"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Bad text: ' + messages[0].content) }}", "refuses them: Bad text: …$"),
        ("\n{{ messages[0].content + 1 }}", "fails at line 2"),
        ("{{ {}[messages[0].content].more }}", "undefined$"),
        ("{{ [1]|map(messages[0].content)|list }}", "filter"),
        ("{{ messages[0].content.format() }}{{ messages[0].content - 1 }}", "cannot be run here"),
    ],
)
def test_errors_quote_nothing_of_the_request(small_model, template, message):
    with pytest.raises((InvalidInputError, NotRenderableError), match=message) as caught:
        Renderer(small_model, template).render(models.chat("secret"))
    assert "secret" not in str(caught.value)
