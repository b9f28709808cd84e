"""No grammar can crash the worker, or keep another request waiting."""

import gc
import json
import time

import psutil
import pytest

from inf2serve.engine import grammar as grammars
from inf2serve.engine.grammar import (
    GrammarCompiler,
    choice_grammar,
    lark_grammar,
    regex_grammar,
)
from inf2serve.engine.matcher.process import GrammarLimits
from inf2serve.engine.matcher.source import GrammarSource, ToolSchema, json_grammar
from inf2serve.errors import RequestError

SLOW = regex_grammar("a?" * 90_000)


def chain(depth):
    link = {"type": "object", "required": ["a"]}
    links = {
        f"{i}": link | {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(depth)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {f"{depth}": {}}}


@pytest.fixture
def chat(chats):
    return chats("alternating")


@pytest.fixture
def compiler(chat, monkeypatch, request):
    monkeypatch.setattr(grammars, "QUICK_CPU_S", 0.1)
    limits = getattr(request, "param", GrammarLimits(compile_cpu_s=0.5))
    compiler = GrammarCompiler(chat.tokenizer, limits)
    compiler.attempts, attempt = [], compiler._compile
    compiler._compile = lambda *given: compiler.attempts.append(given[0]) or attempt(*given)
    before = set(psutil.Process().children(recursive=True))
    compiler.processes = lambda: set(psutil.Process().children(recursive=True)) - before
    yield compiler
    compiler.close()


def ready(compiler, source):
    grammar = compiler.compile(source, "field")
    grammar.ready.result()
    return grammar


def test_a_deep_schema_is_an_answer_or_a_refusal(chat, compiler):
    with pytest.raises(RequestError, match=r"field: cannot be enforced: .*(deep|limit)"):
        ready(compiler, json_grammar(chain(20_000)))
    tool = ToolSchema("arguments", "f", json.dumps(chain(300)), is_strict=True)
    grammar = ready(chat.model.grammars, GrammarSource("start: arguments", (tool,)))
    assert chat.follow(grammar.copy(), '{"a":' * 300 + "1" + "}" * 300)


def test_a_slow_grammar_is_refused_once_and_holds_up_no_other(compiler):
    slow = [compiler.compile(SLOW, "field") for _ in range(3)]
    abandoned = compiler.compile(regex_grammar("b?" * 90_000), "field")
    abandoned.ready.cancel()
    ready(compiler, regex_grammar("quick"))
    assert not slow[0].ready.done()
    for grammar in slow:
        with pytest.raises(RequestError, match=r"takes over 0\.5 s or 512 MiB"):
            grammar.ready.result()
    assert compiler.compile(SLOW, "field").ready.done()
    assert sorted(compiler.attempts, key=len) == [regex_grammar("quick"), SLOW, SLOW]


def test_a_short_grammar_goes_ahead_of_long_ones(compiler):
    long = [compiler.compile(regex_grammar(letter * 999), "field") for letter in "abcd"]
    ready(compiler, regex_grammar("short"))
    long[-1].ready.result()
    assert regex_grammar("short") in compiler.attempts[:2]


def test_identical_grammars_compile_once_and_old_ones_are_let_go(chat, compiler, monkeypatch):
    monkeypatch.setattr(grammars, "CACHED_GRAMMARS", 2)
    for word in "aabacde":
        assert chat.follow(ready(compiler, regex_grammar(word)), word)
    assert len(compiler.attempts) == 5
    gc.collect()
    deadline = time.monotonic() + 10
    while len(compiler.processes()) > 3 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(compiler.processes()) == 3


@pytest.mark.parametrize(
    "compiler", [GrammarLimits(token_cpu_s=0.001, saved_cpu_s=0.02)], indirect=True
)
@pytest.mark.parametrize(
    "source",
    [lark_grammar("start: x\nx: x x | /[a-z]/"), regex_grammar("x|[ab]{3}" + "a?" * 5000)],
    ids=["ever slower", "slow at once"],
)
def test_a_grammar_that_is_slow_for_its_tokens_fails_alone(chat, compiler, source):
    grammar = ready(compiler, source)
    while not grammar.error:
        grammar.advance(chat.tokenizer.token_bytes.index(b"a"))
    assert grammar.error == grammars.TOO_SLOW and grammar.forbidden().all()
    assert chat.follow(grammar.copy(), "x")


@pytest.mark.parametrize("compiler", [GrammarLimits(memory_bytes=2**23)], indirect=True)
def test_a_grammar_cannot_take_much_memory(compiler):
    ready(compiler, regex_grammar("a?" * 10))
    with pytest.raises(RequestError, match="8 MiB"):
        ready(compiler, regex_grammar("a?" * 5000))


def test_lost_processes_are_replaced(chat, compiler):
    grammar = ready(compiler, regex_grammar("ab"))
    processes = compiler.processes()
    for process in processes:
        process.kill()
    psutil.wait_procs(processes, timeout=0.3)
    grammar.advance(chat.tokenizer.token_bytes.index(b"a"))
    assert grammar.error and grammar.forbidden().all()
    assert chat.follow(ready(compiler, regex_grammar("ab")), "ab")


@pytest.mark.parametrize(
    "source",
    [
        regex_grammar("yes/no|<s>"),
        choice_grammar(["yes/no", "<s>"]),
        lark_grammar('root ::= "yes/no" | "<s>"'),
    ],
)
def test_each_kind_of_source(chat, source):
    grammar = ready(chat.model.grammars, source)
    assert chat.follow(grammar.copy(), "yes/no") and not chat.follow(grammar.copy(), "yes")
    assert chat.tokenizer.special_tokens.isdisjoint(chat.follow(grammar.copy(), "<s>")[:-1])
