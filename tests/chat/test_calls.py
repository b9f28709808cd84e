"""What a model means to think, say or call is what the client gets."""

import pytest

from inf2serve.errors import RequestError
from tests.support.chat import tool

READ = {"properties": {"end": {"type": "integer"}, "start": {"type": "integer"}, "path": {}}}
TOOLS = [tool("read", READ), tool("read.all"), tool("rest")]
ARGUMENTS = '{"start": 1, "path": "}\\"{ </tool_call>", "end": 2}'
CALL = ("read", {"start": 1, "path": '}"{ </tool_call>', "end": 2})
REST = ("rest", {})
JSON_OBJECT = {"response_format": {"type": "json_object"}}

LLAMA = f'{{"name": "read", "parameters": {ARGUMENTS}}}'
LLAMA_REST = '{"type": "function", "name": "rest", "parameters": {}}'
HERMES = f'<tool_call>\n{{"name": "read", "arguments": {ARGUMENTS}}}\n</tool_call>'
HERMES_REST = '<tool_call>{"name":"rest","arguments":{}}</tool_call>'
MISTRAL = f'[TOOL_CALLS] [{{"name": "read", "arguments": {ARGUMENTS}}}'
MISTRAL_REST = ', {"name": "rest", "arguments": {}, "id": "abcDEF123"}]'
MISTRAL_2025 = f"[TOOL_CALLS]read[ARGS]{ARGUMENTS}"
ONE_AND_TWO_CALLS = [
    ("alternating", LLAMA, f"{LLAMA}\n{LLAMA_REST}\n"),
    ("llama", LLAMA, f"{LLAMA}; {LLAMA_REST}"),
    ("llama", f"<|python_tag|>{LLAMA}", f"<|python_tag|>{LLAMA}\n{LLAMA_REST}"),
    ("hermes", f"{HERMES}\n", f"{HERMES}\n{HERMES_REST}"),
    ("mistral", f"{MISTRAL}]", MISTRAL + MISTRAL_REST),
    ("mistral-2025", MISTRAL_2025, f"{MISTRAL_2025}[TOOL_CALLS]rest[CALL_ID]abcDEF123[ARGS]{{}}"),
]


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, JSON_OBJECT])
@pytest.mark.parametrize(("style", "one", "two"), ONE_AND_TWO_CALLS)
def test_each_family_calls_in_its_own_format(chats, style, one, two, options):
    chat = chats(style, "llama" if style == "mistral" else "opt")
    assert chat.say(two, tools=TOOLS, **options) == {"calls": [CALL, REST]}
    options = options | {"parallel_tool_calls": False}
    assert chat.say(one, tools=TOOLS, **options) == {"calls": [CALL]}
    assert chat.say(two, tools=TOOLS, **options) is None


@pytest.mark.parametrize(("style", "one", "two"), ONE_AND_TWO_CALLS[2:])
def test_text_may_come_before_a_marked_call(chats, style, one, two):
    text = f"I will look <here> [now].\n\n{one}"
    expected = {"content": "I will look <here> [now].", "calls": [CALL]}
    assert chats(style).say(text, tools=TOOLS) == expected
    assert chats(style).say(text, tools=TOOLS, tool_choice="required") is None
    assert chats(style).say(text.replace("start", "other"), tools=TOOLS) is None
    assert chats(style).say(text.replace("read", "write"), tools=TOOLS) is None


@pytest.mark.parametrize("style", ["alternating", "llama", "hermes", "mistral"])
@pytest.mark.parametrize(
    "text", ['{"answer": 1}', '{"name": "Ada", "parameters": {}}', " <table> [1]\n", '{"name": "re']
)
def test_an_answer_is_never_turned_into_a_call(chats, style, text):
    assert chats(style).say(text, tools=TOOLS) == {"content": text}


def test_a_json_answer_cannot_pass_for_a_call(chats):
    say = chats("llama").say
    assert say('{"name": "rest"}', tools=TOOLS, **JSON_OBJECT) == {"content": '{"name": "rest"}'}
    assert say('{"name": "rest", "parameters": {"a": 1}}', tools=TOOLS, **JSON_OBJECT) is None


def test_added_tokens_are_allowed_wherever_their_text_is(chats):
    chat = chats("hermes")
    text = '<think>a</think>b <table><|im_start|>c<tool_call>{"name": "read", "arguments": '
    text += '{"path": "<table>"}}</tool_call>'
    assert chat.say(text, tools=TOOLS) == {
        "reasoning": "a",
        "content": "b <table>c",
        "calls": [("read", {"path": "<table>"})],
    }
    added = chat.reference.added_tokens_decoder
    spelled = [added[token].content for token in chat.last_tokens if token in added]
    assert (
        "".join(spelled) == "<think></think><table><|im_start|><tool_call><table></tool_call></s>"
    )


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize(
    ("answer", "options", "expected"),
    [
        ("Yes </think>", {}, {"content": "Yes </think>"}),
        ("Yes", {"tools": TOOLS}, {"content": "Yes"}),
        ('{"a": 1}', JSON_OBJECT, {"content": '{"a": 1}'}),
        ('{"a": 1}', JSON_OBJECT | {"tools": TOOLS}, {"content": '{"a": 1}'}),
        (HERMES, {"tools": TOOLS}, {"calls": [CALL]}),
        (HERMES, {"tools": TOOLS, "tool_choice": "read"}, {"calls": [CALL]}),
    ],
)
def test_thinking_comes_back_apart_and_a_grammar_starts_after_it(
    chats, opens, answer, options, expected
):
    thought = "Maybe <tool_call> {\n\nor not"
    text = "<think>" * (not opens) + f"\n{thought}\n</think>\n\n{answer}"
    said = chats("hermes").say(text, chat_template_kwargs={"opens": opens}, **options)
    assert said == {"reasoning": thought} | expected


@pytest.mark.parametrize(
    "off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_thinking_can_be_turned_off(chats, off):
    say = chats("hermes").say
    assert say("<think>a</think>{}", **JSON_OBJECT, **off) is None
    assert say("<think>a</think>prose", **JSON_OBJECT) is None
    assert say("{}", **JSON_OBJECT, **off) == say("{}", **JSON_OBJECT) == {"content": "{}"}


def test_a_model_that_does_not_think_keeps_its_text(chats):
    assert chats("llama").say("<think>a</think>") == {"content": "<think>a</think>"}


@pytest.mark.parametrize(
    "choice",
    [
        "rest",
        {"name": "rest"},
        {"function": {"name": "rest"}},
        {"type": "function", "name": "rest"},
    ],
)
def test_tgi_names_a_tool_in_several_ways(chats, choice):
    say = chats("llama").say
    assert say(LLAMA_REST, tools=TOOLS, tool_choice=choice) == {"calls": [REST]}
    assert say(LLAMA, tools=TOOLS, tool_choice=choice) is None


@pytest.mark.parametrize("name", ["Page[int]", "météo", "get weather", "a@b"])
@pytest.mark.parametrize(("style", "one", "two"), ONE_AND_TWO_CALLS)
def test_a_name_need_not_be_an_identifier(chats, style, one, two, name):
    said = chats(style).say(two.replace("rest", name), tools=[*TOOLS, tool(name)])
    assert said == {"calls": [CALL, (name, {})]}
    said = chats(style).say(one.replace("read", name), tools=[tool(name, READ)])
    assert said == {"calls": [(name, CALL[1])]}


@pytest.mark.parametrize("name", ['a"b', "a\\b", "a\nb", "</tool_call>", " a", "a ", "", "a" * 129])
def test_a_name_that_could_break_a_call_is_refused(chats, name):
    with pytest.raises(RequestError, match=r"tools\.0\.function\.name"):
        chats("hermes").say("Hi", tools=[tool(name)])
