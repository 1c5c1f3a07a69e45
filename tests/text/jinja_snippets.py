"""Pieces of Jinja, one to a line. The expected results come from jinja2 itself."""

# ruff: noqa: E501

VARIABLES = {
    "s": "  Héllo, wörld 世界😀 \n",
    "n": 7,
    "null": None,
    "xs": [3, 1, 2],
    "words": ["b", "A", "a", "C", "é"],
    "d": {"b": 1, "a": [True, None, 2.5], "C": {"x": "it's"}},
    "schema": {"type": "array", "items": {"type": "string"}, "pop": 1, "max": 2**64 - 1},
    "people": [
        {"name": "Zoe", "age": 30, "pet": {"kind": "cat"}},
        {"name": "al", "age": 25, "admin": True, "pet": {"kind": "dog"}},
        {"name": "Bo", "age": 30, "admin": False, "pet": {"kind": "cat"}},
    ],
    "tree": [{"n": 1, "kids": [{"n": 2, "kids": [{"n": 3}]}, {"n": 4}]}, {"n": 5}],
    "odd": "\0\x1f\x7f\x85\xa0\xad\u2028\ufeff\U000e0001\"'\\\b\f\t<&>/",
}

EXPRESSIONS = r"""
1, 0x1F, 0o17, 0b11, 1_000, 1.5, 1e3, 2E-2, 1_0.0_1, true, False, none, None, (), (1,), [1,], {}
1e15, 1e16, 1.5e300, 0.0001, 0.00001, -0.0, 0.1 + 0.2, 1 / 3, 123456789.125, 5e-324, 100.0
'a' "b" 'c', '\n\t\\\'\"\a\b\f\v\x41\101\0\u00e9\U0001F600\d\é', "it's", 'say "x"', '\'"', '}}'
odd, [odd], odd|tojson, odd|tojson(ensure_ascii=true), odd|e, odd|length, s|tojson(true)
{'a': {'b': 1}}, {1: 'x', 1.0: 'y', true: 'z', (1, 2): none}, {'a': 1, 'b': 2, 'a': 3}
1 + 2 * 3, 2 ** 3 ** 2, (-2) ** 2, 2 ** -1, 2 ** 100, 1 ~ 2 * 3, -n|abs, - - n, +true, true + true
7 // 2, -7 // 2, 7 // -2, 7 % -2, -7 % 2, 7.5 // 2, -7.5 % 2, 6 / 3, 7 // -1, 1 // 0.1
'ab' * 2, 2 * [1], 'a' * -1, xs + [4], (1,) + (2,), 'a' ~ none ~ 1.0 ~ missing ~ xs
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0 == true, 'a' < 'é' < '世', [1, 2] < [1, 3], [1] < [1, 0], xs == (3, 1, 2)
d == dict(C=d.C, a=d.a, b=1), missing == missing, missing == none, none == false, '1' == 1
'ö' in s, 2 in xs, 'a' in d, 1 not in d, 1 in missing, not 1 in xs, '' in '', 2 in range(3)
0 or 'x', '' and 1, none or none, 1 and [] or {}, not not s, missing or 2, 0 and missing.x
1 if n else 2, 1 if not n, 1 if 0 else 2 if 0 else 3, (1 if 0) is defined
xs[0], xs[-1], xs[3], xs[-4], xs.0, [[1, 2]].0.1, xs[true], xs['x'], xs[1.0], s[3], s[-3], s[99]
xs[1:], xs[:-1], xs[::-1], xs[5:1:-2], xs[-9:9], xs[2:1], xs[::2], xs[none:none], (1, 2)[:1]
s[2:7], s[::-1], s[-5:-2], s[1::3], s[9:2], s[:]
d.C.x, d['a'][2], d.zz, null.x, n.x, s.x, d[1], d[[]], d[missing], {(1, 2): 3}[1, 2]
schema['items'], schema.items is callable, schema['pop'], schema.pop is defined, d['items'] is mapping
schema.max, schema.max + 1, schema|tojson
missing|length, missing|list, missing|string, missing|trim, missing|items|list, missing|join
missing is iterable, missing is sequence, missing is callable, missing is none, missing is mapping
d.items(), d.keys(), d.values(), d.get('b'), d.get('z'), d.get('z', 1), d.copy(), d.items()|length
xs.index(2), xs.count(1), xs.copy(), 'b' in d.keys(), d.keys() is sequence, d.keys() is iterable
s.strip(), s.lstrip(), s.rstrip(), s.strip(' \n😀H'), s.strip(''), '\x1c\u3000a\x85\u200b'.strip()
s.split(), s.split(' '), s.split(none, 1), s.split('l', maxsplit=2), ''.split(), ''.split(',')
s.rsplit(), s.rsplit(none, 1), s.rsplit('l', 1), 'aaa'.rsplit('aa'), ',a,'.rsplit(','), ' '.rsplit()
'a\r\nb\rc\n\nd\u2028e\n'.splitlines(), 'a\r\nb'.splitlines(true), ''.splitlines()
s.startswith('  H'), s.endswith(('x', '\n')), s.startswith('é', 3), s.endswith('é', 0, 4)
s.find('l'), s.rfind('l'), s.find('l', 6), s.find('z'), s.index('世'), s.rindex('l', 0, -9)
s.count('l'), 'aaa'.count('aa'), s.count(''), s.partition(','), s.rpartition('l'), s.rpartition('z')
s.replace('l', 'LL'), s.replace('l', '', 2), 'é世'.replace('', '-'), ''.replace('', 'x'), s.partition('z')
s.removeprefix('  '), s.removesuffix('z'), s.removesuffix('\n'), '-'.join(words), ''.join(d)
s.upper(), s.lower(), s.title(), "they're o-k".title(), 'hELLO'.capitalize(), 'é'.ljust(3), 'é'.rjust(3, '0')
'straße ﬁn ǆ'.upper(), 'ΟΔΟΣ Σ İ'.lower(), 'ßa ǆb'.title(), 'ßA'.capitalize()
'12٣'.isdigit(), ''.isdigit(), 'é世'.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'a1'.islower(), '1'.isupper()
'{} {} {{}}'.format(1, xs), '{1}{0}{x!r}'.format('a', none, x='q'), '{:>4}|{:*^6}|{:3}'.format('世', 1, 'a')
'{:.2f} {:+05d} {:x} {:.2} {:4} {:e}'.format(2.675, 42, 255, 'abc', 1.5, 1234.5)
'%s %r %d%% %5.1f|%-4s|%04d|%+d|%X|%g' % (xs, 'a', 3.9, 2.25, 'é', -7, 1, 255, 1e-5), '%s' % n, '%(b)s' % d
'%s-%s'|format(1, 'a'), '%(x)s'|format(x=1), '%.2s|%5s' % ('世界x', true)
missing|default('x'), null|default('x'), ''|d('x', true), missing|default, missing|d(other) is defined
s|trim, 'xax'|trim('x'), 12|trim, s|upper, s|lower, 'o-k (hi) tHEY\'re'|title, 'aB c'|capitalize
s|replace('l', 1), s|replace('l', 'x', 1), s|wordcount, 'ab'|center(5), 'a'|center(4), d|string
'a\n\nb\n'|indent, 'a\n\nb'|indent(2, true), 'a\n\nb\n'|indent('> ', blank=true), ''|indent(first=true)
'one two three four five'|truncate(12), 'one two three four five'|truncate(12, true, '…', 0), s|truncate
'42'|int, ' -4_2 '|int, '4.9'|int, 'x'|int(-1), null|int, -3.9|int, '0x1f'|int(0, 16), true|int, xs|int
'1.5'|float, '1e3'|float, 'x'|float, n|float, 'inf'|float|string, '-nan'|float|string, '0x1'|float, 'nan'|int
2.5|round, 2.675|round(2), 7|round, 2.11|round(1, 'ceil'), 2.9|round(0, 'floor'), 1250|round(-2), -0.0|abs
'<'|safe + '<', '<' + '<'|safe, '<'|safe ~ '<', '<'|e|e, '<'|safe|e, '<'|safe is escaped
d|tojson, d|tojson(indent=2), d|tojson(indent=0), d|tojson(indent='\t', sort_keys=true), [[], {}]|tojson(indent=1)
d|tojson(separators=(',', ':')), {1: 2, none: 1e22, 1.5: (1,)}|tojson, ['nan'|float, '-inf'|float]|tojson
xs|first, xs|last, s|first, s|last, d|first, d|last, []|first, ''|last, xs|count, d|length, s|list
xs|reverse|list, s|reverse, xs|select|reverse, xs|sum, [[1], [2]]|sum(start=[]), people|sum('age')
xs|sort, words|sort, words|sort(true), words|sort(case_sensitive=true), words|unique|list, [1, 1.0, 2]|unique|list
people|sort(attribute='age,name')|join(' ', 'name'), people|sort(true, attribute='age')|join(attribute='name')
d|dictsort, d|dictsort(true), {'a': 2, 'b': 1}|dictsort(by='value'), d|dictsort(reverse=true), d|items|list
xs|min, xs|max, words|max, words|min, []|max, (people|max(attribute='age')).name, xs|join(', ')
people|map(attribute='pet.kind')|list, people|map(attribute='admin', default=0)|list, [xs]|map(attribute=1)|list
words|map('upper')|list, words|map('replace', 'a', 'x')|list, null|map('upper')|list, missing|select|list
xs|select('odd')|list, xs|reject('>', 1)|list, [0, '', 1]|select|list, words|select('in', 'ab')|list
people|selectattr('admin')|list, people|rejectattr('admin', 'defined')|list, people|selectattr('age', 'equalto', 30)|first
1 if []|select else 0, xs|select is iterable, xs|select is sequence, xs|batch(2)|list, xs|batch(2, 0)|list
n is odd, n is even, n is divisibleby 7, n is not divisibleby(2), n is in xs, n is ge 7 and n is lt 8
true is number, true is integer, true is boolean, 1 is true, false is false, 1.0 is float, d is sequence
s is string, s is iterable, n is iterable, 'a' is lower, 'A1' is upper, range is callable, n is callable
xs is sameas xs, xs is sameas [3, 1, 2], null is sameas none, 0 is sameas false, 'trim' is filter, 'x' is test
range(3)|list, range(1, 7, 2)|list, range(5, -1, -2)|list, range(0)|list, range(9)[2:4]|list, range(4)[-1]
dict(d, z=1), dict([('a', 1)]), dict(**{'k': 1}), range(*[1, 3])|list, namespace(d, k=2).b
""".strip().splitlines()

TEMPLATES = r"""
{% if 0 %}a{% elif none %}b{% elif n %}c{% else %}d{% endif %}{% if missing: %}e{% else %}f{% endif %}
{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last }}{% endfor %}
{% for x in xs %}{{ loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b'), loop['depth'] }}{% endfor %}
{% for p in people %}{{ loop.changed(p.age > 0) }}{% endfor %}{% for c in s %}[{{ c }}]{% endfor %}
{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}{% for (a, b), c in [('xy', 1)] %}{{ b, c }}{% endfor %}
{% for x in xs if x > 1 %}{{ x, loop.last, loop.length }}{% else %}no{% endfor %}{% for x in missing %}{% else %}no{% endfor %}
{% for x in 1, 2, 3, 4 %}{% if x == 1 %}{% continue %}{% elif x == 3 %}{% break %}{% endif %}{{ x }}{% endfor %}
{% for x in xs %}{% break %}{% else %}else{% endfor %}
{% for x in xs %}{% for y in xs %}{{ loop.index }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}{{ x, loop }}
{% set ns = namespace(done=false) %}{% for x in xs if not ns.done %}{{ x }}{% set ns.done = x == 1 %}{% endfor %}
{% for t in tree recursive %}({{ t.n }}:{{ loop.depth }}{{ loop(t.kids) }}){% else %}.{% endfor %}
{% set a = 1 %}{% for x in xs %}{{ a }}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}{% if a %}{% set a = 5 %}{% endif %}{{ a }}
{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a, b }}{% set n = n + 1 %}{{ n }}{% set é = 1 %}{{ é }}
{% set ns = namespace() %}{% set ns.me = ns %}{% set ns.a, b = 1, 2 %}{{ ns.me.me['a'], ns.z, ns is mapping }}
{% set t %} a{{ n }}{% set inner = 1 %} {% endset %}[{{ t }}{{ inner }}]{% set u | trim | upper %} b {% endset %}{{ u }}
{% filter upper | replace('A', '-') %}a{{ s }}{% endfilter %}{% with n = 1, m = n %}{{ n, m }}{% endwith %}{{ n, m }}
{% generation %}a{{ n }}{% set n = 1 %}{% endgeneration %}{{ n }}
{% macro f(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}{{ f(1) }}{{ f(1, 2, c=3) }}{{ f(b=2) }}{{ f(0)|length }}
{% macro f(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ f(1, 2, 3, x=4) }}{{ f(*xs, **{'k': 1}) }}
{% macro f(k) %}{% if k %}{{ k }}{{ f(k - 1) }}{% endif %}{% endmacro %}{{ f(100) }}
{% macro f() %}{{ late, x }}{{ g() }}{% endmacro %}{% macro g() %}g{% endmacro %}{% set late = 1 %}{% for x in xs %}{{ f() }}{% endfor %}
{% macro f(t) %}<{{ t }}{{ caller(2) if caller is defined }}>{% endmacro %}{% call(k) f('a') %}{{ k * n }}{% endcall %}{{ f('b') }}
{% set g = xs|map('string') %}{{ g|first }}{{ g|list }}{{ g|list }}{% set j = joiner('|') %}{{ j() }}a{{ j() }}b{{ j() }}
{# {{ x }} {% y %} #}a{ b }} %} {% raw %}{{ x }}{% if %}{% endraw %}{{ {'a': {'b': 1}}.a }}
{% if false %}{{ 1|nonesuch }}{% endif %}fine
""".strip().splitlines()

# jinja2 fails on each too. After the arrow is a part of our message.
FAULTS = r"""
{{ missing.x }} -> 'missing' is undefined
{{ d.zz[0] }} -> dict has no 'zz'
{{ 'a' + missing }} -> 'missing' is undefined
{{ s + xs }} -> cannot apply + to str and list
{{ n < 'a' }} -> int and str
{{ n // 0 }} -> division by zero
{{ n in s }} -> expected a string, not int
{{ 'a' in null }} -> not None
{{ xs in d }} -> cannot be a key
{{ null[1:] }} -> to slice
{{ xs[::0] }} -> step is zero
{{ null|length }} -> not None
{{ xs|select|length }} -> not generator
{{ missing|tojson }} -> 'missing' is undefined
{{ d.keys()|tojson }} -> not dict_keys
{{ n|nonesuch }} -> no filter named 'nonesuch'
{{ n is nonesuch }} -> no test named 'nonesuch'
{{ s.nonesuch() }} -> str has no 'nonesuch'
{{ nonesuch() }} -> 'nonesuch' is undefined
{{ n() }} -> expected a function, not int
{{ xs.append(1) }} -> append() changes its object
{{ s.split('') }} -> separator is empty
{{ s.strip(1, 2) }} -> at most 1 arguments
{{ s|replace('a') }} -> 'new' is missing
{{ s|trim(x=1) }} -> unexpected argument 'x'
{{ '%s %s' % n }} -> more fields than values
{{ range(100001)|length }} -> more than 100000 items
{% for x in null %}{% endfor %} -> not None
{% for a, b in [xs] %}{% endfor %} -> expected 2 values to unpack, not 3
{% set d.x = 1 %} -> expected a namespace
{% macro f(a) %}{% endmacro %}{{ f(1, 2) }} -> at most 1 arguments
{% macro f(a) %}{% endmacro %}{{ f(b=2) }} -> no argument 'b'
{% macro f() %}{{ f() }}{% endmacro %}{{ f() }} -> nest more than
{{ raise_exception('No ' ~ n) }} -> No 7
{% if n %} -> has no 'endif'
{% for x in xs %}{% endif %} -> misplaced tag 'endif'
{% break %} -> outside a loop
{% include 'x' %} -> tag 'include'
{% set 1 = 2 %} -> can be assigned
{{ 1 + }} -> expected an expression, not '}}'
{{ (1 }} -> expected ')'
{{ 1 2 }} -> expected '}}', not '2'
{{ 'a }} -> never ends
{{ '\x4' }} -> cut short
{{ n ? 1 }} -> unexpected '?'
{{ n -> ends inside a tag
{# a -> never ends
{% raw %}a -> no 'endraw'
""".strip().splitlines()
