"""The Jinja interpreter against jinja2, in the environment that transformers sets up."""

import random

import pytest
from text.jinja_snippets import EXPRESSIONS, FAULTS, TEMPLATES, VARIABLES
from text.template_driver import render, render_all
from transformers.utils.chat_template_utils import _compile_jinja_template


def reference(source):
    """None if jinja2 fails."""
    try:
        return _compile_jinja_template(source).render(**VARIABLES)
    except Exception:
        return None


def assert_all_agree(sources):
    answers = render_all([{"flag": source, "variables": VARIABLES} for source in sources])
    for source, answer in zip(sources, answers, strict=True):
        assert answer.get("text") == reference(source), (source, answer)
    assert sum("text" in answer for answer in answers) > len(sources) / 4


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("source", [f"{{{{ {line} }}}}" for line in EXPRESSIONS] + TEMPLATES)
def test_renders_as_jinja2(source):
    expected = _compile_jinja_template(source).render(**VARIABLES)
    assert render(flag=source, variables=VARIABLES) == {"text": expected}


@pytest.mark.parametrize("fault", FAULTS)
def test_fails_where_jinja2_fails_and_says_why(fault):
    source, message = fault.split(" -> ")
    assert reference(source) is None
    assert message in render(flag=source, variables=VARIABLES)["error"]


def test_white_space_control():
    rng = random.Random(1)

    def text():
        pieces = [" ", "\t", "\n", "\n", "\r\n", "\r", "\u3000", "a"]
        return "".join(rng.choices(pieces, k=rng.randrange(4)))

    def tag(opening, inside, closing):
        before, after = rng.choices(["", "", "-", "+"], k=2)
        return f"{text()}{opening}{before} {inside} {after}{closing}{text()}"

    def piece():
        return rng.choice(
            [
                tag("{{", "n", "}}"),
                tag("{#", "note", "#}"),
                tag("{%", "if n", "%}") + tag("{%", "endif", "%}"),
                tag("{%", "raw", "%}") + tag("{%", "endraw", "%}"),
            ]
        )

    assert_all_agree([piece() + piece() for _ in range(1000)])


def test_operators_on_random_operands():
    rng = random.Random(2)
    atoms = ["n", "0", "2", "1.5", "true", "null", "missing", "xs", "d", "'a'", "''", "(1, 2)"]
    infixes = ["+", "-", "*", "/", "//", "~", "==", "!=", "<", ">=", "in", "not in", "and", "or"]
    forms = ["-{}", "not {}", "({})", "{}|length", "{}|string", "({} is number)", "[{}]", "{}[0]"]
    forms += ["{} if {} else {}", *(f"{{}} {infix} {{}}" for infix in infixes)]

    def expression(depth):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice(atoms)
        return rng.choice(forms).format(*(expression(depth - 1) for _ in range(3)))

    assert_all_agree([f"{{{{ {expression(2)} }}}}" for _ in range(2000)])


@pytest.mark.parametrize(
    "source",
    [
        "a\n{# b\n #}{{ n ? }}",
        "{{ 'a\n' }}\n{% nonesuch %}\n",
        "{% if n -%}\n\n{{ missing.x }}\n{% endif %}",
        "{{ n\n|string\n|nonesuch }}",
        "\n{% macro f() %}\n{{ n + s }}\n{% endmacro %}\n{{ f() }}",
    ],
)
def test_errors_name_the_line(source):
    assert "line 3:" in render(flag=source, variables=VARIABLES)["error"]


def repeating(statement):
    return f"{{% set a = namespace(x=1) %}}{{% for i in range(9999) %}}{statement}{{% endfor %}}"


UNBOUNDED = {
    "brackets": ("{{ " + "(" * 100_000 + " }}", "nests more than"),
    "signs": ("{{ " + "-" * 100_000 + "1 }}", "nests more than"),
    "blocks": ("{% if 1 %}" * 10_000, "nests more than"),
    "operators": ("{{ 1" + " + 1" * 100_000 + " }}", "operators deep"),
    "recursive loop": ("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "nest more"),
    "list depth": (repeating("{% set a.x = [a.x] %}"), "nested more than"),
    "method depth": (repeating("{% set a.x = {'k': a.x}.get %}"), "nested more than"),
    "string": ("{{ 'ab' * 10 ** 30 }}", "longer than"),
    "output": ("{% set s = 'a' * 99999 %}" + repeating("{{ s }}"), "longer than"),
    "list": ("{{ [1, 2] * 10 ** 12 }}", "more than 1048576 items"),
    "integer": ("{{ 9 ** 99999999999 }}", "128 bits"),
    "kept loop": (repeating("{% set a.x = loop %}") + "{{ a.x.last }}", "has ended"),
    "kept macro": (
        repeating("{% macro f() %}{{ i }}{% endmacro %}{% set a.x = f %}") + "{{ a.x() }}",
        "outside the block",
    ),
}


@pytest.mark.parametrize("name", UNBOUNDED)
def test_a_runaway_template_ends_in_an_error(name):
    source, message = UNBOUNDED[name]
    assert message in render(flag=source)["error"]


# Within the limits on one value and on steps, each would take from many seconds to years.
LARGE = "{% set s, t, xs, twin = 'a' * 10**6, 'a' * 10**6, [0] * 10**5, namespace(x=1) %}"
COSTLY = {
    "expressions": repeating(
        "{% for j in range(999) %}{{ '' if i" + " + 1" * 99 + " }}{% endfor %}"
    ),
    "doubled lists": "{% set a = namespace(x=1) %}{% for i in range(99) %}"
    "{% set a.x, twin.x = [a.x, a.x], [twin.x, twin.x] %}{% endfor %}{{ a.x == twin.x }}",
    "keys": "{{ range(100000)|unique|list|length }}",
    "sum": "{{ ([[0] * 10] * 10**5)|sum(start=[])|length }}",
    "search": "{{ (s * 2).rfind(s ~ 'b') }}",
    "strip": "{{ s.strip('b' * 10**6 ~ 'a') }}",
    **{
        expression: repeating(f"{{% set a.x = {expression} %}}")
        for expression in [
            "s ~ i",
            "s == t",
            "s|length",
            "s is upper",
            "xs[1:]",
            "1 in xs",
            "xs|max",
        ]
    },
}


@pytest.mark.parametrize("name", COSTLY)
def test_the_work_of_a_rendering_is_bounded_in_all(name):
    assert "too much work" in render(flag=LARGE + COSTLY[name])["error"]


ROOM_TO_WORK = {"text": "a" * 10**6}


def test_a_large_input_buys_no_more_steps():
    source = "{% set r = range(9999) %}" + repeating("{% for j in r %}{% endfor %}")
    assert "more than 10000000 steps" in render(flag=source, variables=ROOM_TO_WORK)["error"]


def test_the_values_that_live_at_once_are_bounded_in_all():
    strings = "{{ range(99)|map('center', 10**7)|list|length }}"
    arguments = "{% macro f() %}{{ f(*varargs) }}{% endmacro %}{{ f(*[0] * 10**6) }}"
    for source in strings, arguments:
        assert "more than 512 MiB" in render(flag=source, variables=ROOM_TO_WORK)["error"]
    in_turn = "{% for i in range(999) %}{% set copy = text ~ i %}{% endfor %}"
    assert render(flag=in_turn, variables=ROOM_TO_WORK) == {"text": ""}
