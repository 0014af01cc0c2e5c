"""GBNF, against the definition of a grammar and against llama.cpp's sampler."""

import json
import random
import re

import pytest
from support.gbnf import LETTERS, Forerun, LlamaCpp, gbnf_of, language_of, random_rules
from support.tiny import START_TURN, user

import forerun
from forerun._formats.gguf import read_gguf
from forerun._text.from_folder import vocabulary_from_folder
from forerun._text.from_gguf import vocabulary_from_gguf

VERDICT = 'root ::= why " Verdict: " ("yes" | "no")\nwhy ::= [^\\n]+'
SUMS = r"""
root    ::= (sum "=" gap operand "\n")+
sum     ::= operand ([-+*/] gap operand)*
operand ::= (name | digits | "(" gap sum ")") gap
name    ::= [a-z] [a-z0-9]*
digits  ::= [0-9]+
gap     ::= [ \n]*
"""
OBJECTS = r"""
root   ::= "{" gap (pair ("," gap pair)*)? "}"
pair   ::= string ":" gap (string | [0-9]+ | root) gap
string ::= "\"" ([^"\\] | "\\" ["\\n])* "\""
gap    ::= " "?
"""
MARKUP = 'root ::= "<" name ">" (root | [a-z <])* "</" name ">"\nname ::= [a-z]+'
LAYOUT = """# A comment, then an empty line

root ::=   # the body may begin on the next line
  "a#" (
    "b"  # within brackets, a rule goes on
    | [#c]
  ) |
  last-one
last-one ::= "d" # no new line ends this"""

# A grammar, texts that it has, and texts that it lacks. llama.cpp reads all of these.
CASES = {
    "a rule that could run on": (
        VERDICT,
        ["It is. Verdict: yes", "a Verdict: no Verdict: yes", "  Verdict: no"],
        [" Verdict: yes", "It is.", "a\nb Verdict: no", "a Verdict: yes!"],
    ),
    "sums": (
        SUMS,
        ["1+2=3\n", "(a1 * (2-b)) = c \n\nx=(y)\n"],
        ["1+2=3", "(1=2\n", "1+=2\n", "1a=2\n"],
    ),
    "objects": (OBJECTS, ["{}", '{"a": {"b\\"":12 }, "":"}"}'], ['{"a"}', '{"a":1,}', "{}}"]),
    "markup": (MARKUP, ["<a>b <c<d></d></e>"], ["<a>", "<a><b></b>"]),
    "an escaped hyphen": (r"root ::= [a-z\-]+", ["a-z", "-"], ["A", "a\\"]),
    "a hyphen at either end": ("root ::= [-a] [b-]", ["--", "ab"], ["bb", "aa"]),
    "a range of escapes": (r"root ::= [\u0400-\u04FF]+", ["ЀЖӿ"], ["Ͽ", "Ԁ", "u"]),
    "an escape in a string": (r'root ::= "caf\u00e9"', ["café"], ["cafe", "cafè"]),
    "long escapes": (r"root ::= [\U0001F600-\U0001F64F]", ["😀", "🙏"], ["🗿", "🙐"]),
    "short escapes": (r'root ::= "\x41\xe9\t\r\n\\\"\[\]"', ['Aé\t\r\n\\"[]'], ["A"]),
    "a long escape in a string": (r'root ::= "\U0001F600" "😀"?', ["😀", "😀😀"], ["😁"]),
    "signs of other notations": (r'root ::= [[\]/&&~~^.]+ "/.*"', ["[]/&~^./.*"], ["a/.*", "//a"]),
    "a negated class": (r"root ::= [^a-cé\n]", ["d", "è", "😀"], ["b", "é", "\n"]),
    "a rule named start": ('start ::= "a"\nroot ::= start "b"', ["ab"], ["a"]),
    "names that differ in case": (
        'root ::= aB a-b AB\naB ::= "1"\na-b ::= "2"\nAB ::= "3"',
        ["123"],
        ["111"],
    ),
    "a string with Lark in it": ('root ::= "a\nstart: b"', ["a\nstart: b"], ["b"]),
    "a dot": ('root ::= "a" . "b"', ["a\nb", "a\rb", "aéb"], ["ab", "a\n\nb"]),
    "layout": (LAYOUT, ["a#b", "a##", "a#c", "d"], ["a", "a#d"]),
    "CRLF": (LAYOUT.replace("\n", "\r\n"), ["a#b", "d"], ["a#", "d\r"]),
    "counts": (
        'root ::= "a"{2} "bc"{1,2} [d]{ 2 , } "e"{0}',
        ["aabcdd", "aabcbcdddd"],
        ["abcdd", "aadd", "aabcbcbcdd", "aabccdd", "aabcd", "aabcdde"],
    ),
    "counts in a recursive rule": (
        'root ::= "(" root{2,3} ")" | "a"{2,40} "ab"',
        ["(aaabaaaab)", "a" * 41 + "b"],
        ["(aaab)", "(" + "aaab" * 4 + ")", "a" * 42 + "b", "aab"],
    ),
    "repeats of repeats": ('root ::= "a"{2}{1,2} "b"+?', ["aa", "aaaabb"], ["aaa", "b"]),
    "empty alternatives": (
        'root ::= ("a" |) (| "b") c\nc ::= | "c" | ""',
        ["", "ac", "abc"],
        ["ba"],
    ),
    "a loop over what may be empty": ('root ::= ("a"? "b"*)* "c"', ["c", "baabc"], ["ca"]),
    "nothing but the empty text": ('root ::= ""', [""], ["a"]),
    "a later definition": ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
    "right recursion": ('root ::= [a-z]+ rest\nrest ::= "," root | "."', ["a.", "ab,c."], ["a,."]),
    "a first byte that is shared": ('root ::= x "è" | "(" root ")"\nx ::= "é"*', ["(ééè)"], ["é"]),
    "a comment's end": (
        'root ::= ("/*" ([^*] | "*"+ [^*/])* "*"+ "/" | "(" root ")" | [/*])+',
        ["/* a **/(/*)", "(/*)*/)"],
        ["/* a", "(/* a)"],
    ),
}
# llama.cpp refuses these.
EXTRAS = {
    "a byte-order mark": ("\ufeff" + LAYOUT, ["a#b", "d"], ["a#"]),
    "left recursion": ('root ::= root "+" [0-9] | [0-9]', ["1", "1+2+3"], ["1+", "12"]),
    "a loop over an empty alternative": ('root ::= ("a" | "")* "c"', ["c", "aac"], ["ca"]),
    "an underscore in a name": ('root ::= a_b\na_b ::= "a"', ["a"], ["b"]),
    "a count over 2,000": ('root ::= "a"{2001} | "b"', ["b"], ["aa"]),
}
PING = {"type": "function", "function": {"name": "ping", "parameters": {"properties": {}}}}


def says(saying, grammar, text):
    """Whether a model that wants to say the text and end is let do so."""
    result = saying(None, text).generate("x", grammar=grammar, max_tokens=len(text.encode()) + 1)
    return (result.text, result.finish_reason) == (text, "stop")


@pytest.fixture(scope="module")
def bytewise(tiny_folder):
    return Forerun(vocabulary_from_folder(tiny_folder))


@pytest.mark.parametrize("name", CASES | EXTRAS)
def test_a_grammar_has_its_texts_and_no_others(saying, name):
    grammar, texts, others = (CASES | EXTRAS)[name]
    assert [text for text in texts + others if says(saying, grammar, text)] == texts


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "a" "::="',
        '// root ::= "b"\nstart: A\nA: "a::="',
        '%llguidance {}\n\n  start : "a::="',
        '\ufeffstart: "a::="',
    ],
)
def test_lark_is_still_lark(saying, grammar):
    assert saying(None, "b").generate("x", grammar=grammar).text == "a::="


@pytest.mark.parametrize(
    ("grammar", "text", "is_allowed"),
    [
        ('root ::= "a" <|im_start|> "b"', "a<|im_start|>b", True),
        (f'root ::= "a" <[{START_TURN}]> "b"', "a<|im_start|>b", True),
        ('root ::= <think> !</think>* </think> "b"', "<think>é <think></think>b", True),
        ('root ::= <think> !</think>* </think> "b"', "<think></think></think>b", False),
        ('root ::= <think> .* </think> "b"', "<think>a</think>b", True),
        ('root ::= <think> .* </think> "b"', "<think>a</think>a</think>b", False),
        ('root ::= <[1,259-260]> "a" | <[260-261]> "b"', "</tool_call>a", True),
        ('root ::= <[1,259-260]> "a" | <[260-261]> "b"', "</tool_call>b", True),
        ('root ::= <[1,259-260]> "a" | <[260-261]> "b"', "<tool_call>b", False),
        ('root ::= !<[1]> "a" | <think> "b"', "<think>a", True),
        ('root ::= !<[1]> "a" | <think> "b"', "<think>b", True),
        ('root ::= !<[1]> "a" | <think> "b"', "<|im_start|>a", False),
    ],
)
def test_tokens_by_name_and_by_id(saying, grammar, text, is_allowed):
    model = saying("hermes", text)
    tokens = model.tokenizer.encode(text, add_special_tokens=False)
    result = model.generate("x", grammar=grammar, max_tokens=len(tokens) + 1)
    assert ((result.tokens, result.finish_reason) == (tokens, "stop")) == is_allowed


ANSWERS = [
    (VERDICT, "<b> is bold. Verdict: yes"),
    (SUMS, "(1+2)=3\n"),
    (OBJECTS, '{"name": {"n": 1}}'),
    (OBJECTS, '{"nap": 1}'),
    (MARKUP, "<title>a <tt></tt></title>"),
    ('root ::= "<" (root | [a-z]) ">"', "<<t>>"),
    ('root ::= "<" (root | [a-z]) ">"', "<t>"),
]


@pytest.mark.parametrize(("grammar", "answer"), ANSWERS)
@pytest.mark.parametrize(
    ("opening", "options"), [("", {"enable_thinking": True}), ("<think>\n", {}), (None, {})]
)
def test_an_answer_after_a_thought(saying, grammar, answer, opening, options):
    thought = "" if opening is None else f"{opening}Let me\nsee.\n</think>\n\n"
    model = saying("hermes", thought + answer)
    result = model.generate(
        user("Hi"), grammar=grammar, chat_template_kwargs=options, max_tokens=80
    )
    assert (result.reasoning, result.text) == ("Let me\nsee." if thought else "", answer)
    assert result.finish_reason == "stop"


@pytest.mark.parametrize(("grammar", "answer"), ANSWERS)
@pytest.mark.parametrize(
    ("call_format", "call"),
    [
        ("hermes", '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'),
        ("llama3", '{"name": "ping", "parameters": {}}'),
        ("mistral args", "[TOOL_CALLS]ping[ARGS]{}"),
    ],
)
def test_an_answer_or_a_call(saying, grammar, answer, call_format, call):
    settings = {"grammar": grammar, "tools": [PING], "max_tokens": 80}
    result = saying(call_format, answer).generate(user("Hi"), **settings)
    assert (result.text, result.finish_reason) == (answer, "stop")
    if grammar == VERDICT:  # its answers may start with a brace, so a call needs its tag
        call = "<|python_tag|>" * (call_format == "llama3") + call
    result = saying(call_format, call).generate(user("Hi"), **settings)
    assert [call["function"]["name"] for call in result.tool_calls] == ["ping"]
    assert (result.text, result.finish_reason) == ("", "tool_calls")


@pytest.mark.parametrize(
    ("grammar", "problem"),
    [
        ("yes or no", "neither Lark, with a rule named start, nor GBNF"),
        ('answer ::= "a"', "without a rule named root"),
        ('root ::= a\n\na ::= "a" b', "line 3: the rule b is not defined"),
        ('root ::= "a\nb ::= [b]', 'line 1: " is never closed'),
        ("root ::= [a-", "line 1: [ is never closed"),
        ('root ::= ("a"\nb ::= "b"', "line 1: ( is never closed"),
        ('root ::= "a")', "')' is out of place"),
        ('root ::= "a"\n  | "b"', "line 2: expected a rule's name"),
        ('root ::= "a" |\nb ::= "b"', "line 2: a rule begins inside another"),
        ('root ::= a\na = "a"', "line 2: expected ::= after a"),
        (r"root ::= [\d]", "expected an escape"),
        (r'root ::= "\u00e"', "expected an escape"),
        ('root ::= * "a"', "* has nothing before it"),
        ('root ::= "a"{,2}', "expected {m}, {m,} or {m,n}"),
        ('root ::= "a"{3,2}', "{3,2} has its bounds the wrong way round"),
        ('root ::= "a"{100001}', "a count is over 100,000"),
        ("root ::= " + "(" * 257 + ")" * 257, "nested more than 256 deep"),
        ("root ::= <b>", "'<b>' is not one token of this model"),
        ("root ::= <[5-3]>", "the wrong way round"),
        ("root ::= <[9999]>", "no token of this model"),
        ('root ::= "a" <|im_end|>', "is an end token"),
        ('root ::= !<[1]>* "a"', "both text and a negated token"),
        ("root ::= [z-a]", "no text fits it"),
        ("root ::= root", "no text fits it"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_grammar_is_refused_with_the_reason(saying, grammar, problem):
    with pytest.raises(forerun.SettingError, match=f"^grammar .*{re.escape(problem)}"):
        saying(None, "a").generate("x", grammar=grammar)


@pytest.mark.parametrize("left_recursion", [False, True])
def test_random_grammars_have_their_languages(bytewise, left_recursion):
    for seed in range(150):
        rules = random_rules(random.Random(seed), left_recursion)
        assert bytewise.language(gbnf_of(rules), LETTERS, 5) == language_of(rules, 5), seed


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (VERDICT, "So Verdict: no " * 400 + "Verdict: yes"),
        (SUMS, "1+" * 1500 + "1=2\n" + "a = b \n\n" * 400),
        (OBJECTS, '{"a":' * 500 + json.dumps({"b": "c" * 3000}) + "}" * 500),
        (
            'root ::= item rest\nrest ::= "," root | ""\nitem ::= "(" root ")" | "a"',
            "a," * 3000 + "a",
        ),
        ('root ::= "a"{0,2001}', "a" * 2002),  # llama.cpp reads so high a bound as none
        (
            "root ::= r0\n"
            + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(3000))
            + 'r3000 ::= ""',
            "a" * 3000,
        ),
        ("root ::= " + "(" * 256 + '"a"' + ' "b")' * 256, "a" + "b" * 256),
        ("root ::= " + " | ".join(f'"w{i}"' for i in range(5000)), "w4999"),
    ],
    ids=["verdict", "sums", "objects", "list", "high bound", "chain", "nesting", "words"],
)
def test_long_texts_and_large_grammars(bytewise, grammar, text):
    assert bytewise.writes(grammar, text.encode(), is_whole=True)


@pytest.fixture(scope="module")
def sides():
    from benchmarks.ggufs import gguf_file

    path = gguf_file("135M", "F16")
    vocabulary = vocabulary_from_gguf(read_gguf(path))
    return Forerun(vocabulary), LlamaCpp(vocabulary, path)


def exchange(sides, grammar, draws):
    """Checks each side's texts with the other. Returns how many of each side's were whole."""
    whole = []
    for writer, reader in (sides, sides[::-1]):
        texts = [writer.draw(grammar, random.Random(seed)) for seed in range(draws)]
        assert [text for text in texts if not reader.writes(grammar, *text)] == [], grammar
        whole.append(sum(is_whole for _, is_whole in texts))
    return whole


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["arithmetic", "c", "chess", "english", "japanese", "json", "json_arr", "list"]
)
def test_llama_cpps_grammars_mean_the_same_here(sides, name):
    from benchmarks.ggufs import llama_cpp_source

    grammar = (llama_cpp_source() / f"grammars/{name}.gbnf").read_text("utf-8")
    assert min(exchange(sides, grammar, 20)) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_tricky_grammars_mean_the_same_in_llama_cpp(sides, name):
    grammar, texts, others = CASES[name]
    for side in sides:
        assert [t for t in texts + others if side.writes(grammar, t.encode(), True)] == texts
    assert min(exchange(sides, grammar, 10)) >= 3


@pytest.mark.slow
def test_random_grammars_mean_the_same_in_llama_cpp(sides):
    rules = (random_rules(random.Random(seed), left_recursion=False) for seed in range(60))
    # Under [^è], llama.cpp refuses a token that is only the first byte of è, and so of Ú.
    grammars = (re.sub(r"\[\^[ab]*[éè][^]]*]", "[^a]", gbnf_of(each)) for each in rules)
    assert sum(min(exchange(sides, grammar, 5)) for grammar in grammars) >= 200
