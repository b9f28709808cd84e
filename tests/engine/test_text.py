import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from inf2serve.checkpoint import Checkpoint
from inf2serve.engine import tokenizer_files
from inf2serve.engine.choice import Choice
from inf2serve.engine.detokenizer import Detokenizer
from inf2serve.engine.request import Event, Request
from inf2serve.engine.stops import StopFinder
from inf2serve.engine.tokenizer import Tokenizer
from inf2serve.errors import RequestError, SetupError


@pytest.fixture(scope="module", params=["opt", "llama"])
def pair(request, checkpoints):
    folder = checkpoints[request.param]
    return Tokenizer(Checkpoint.open(folder)), AutoTokenizer.from_pretrained(folder)


def stream(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@given(st.text() | st.text(" \nHelo wrd,it's.🦙龘"))
def test_text_streams_as_transformers_decodes_it(pair, text):
    tokenizer, reference = pair
    tokens = tokenizer.encode(text)
    assert tokens == reference.encode(text)
    whole = reference.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert "".join(stream(tokenizer, tokens)) == whole


@given(st.lists(st.integers(0, 383), max_size=30))
def test_any_tokens_stream_as_they_decode_whole(pair, tokens):
    tokenizer, reference = pair
    detokenizer = Detokenizer(tokenizer)
    whole = detokenizer.add(*tokens) + detokenizer.flush()
    assert "".join(stream(tokenizer, tokens)) == whole
    if not tokenizer.is_sentencepiece:
        assert whole == reference.backend_tokenizer.decode(tokens)


def test_broken_characters_read_as_in_sentencepiece(checkpoints):
    tokenizer = Tokenizer(Checkpoint.open(checkpoints["llama"]))
    reference = sentencepiece.SentencePieceProcessor(str(checkpoints["llama"] / "tokenizer.model"))
    tokens = tokenizer.encode("a🦙龘")[:-1]
    assert "".join(stream(tokenizer, tokens)) == reference.decode(tokens) == "a🦙\ufffd\ufffd"


def test_a_character_is_sent_as_soon_as_it_is_whole(pair):
    tokenizer, _ = pair
    assert [piece for piece in stream(tokenizer, tokenizer.encode("🦙龘")) if piece] == ["🦙", "龘"]


def test_every_declared_end_of_text_stops(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert Tokenizer(Checkpoint.open(folder)).stop_tokens == {2, 7, 9}


def test_a_missing_tokenizer_is_named(checkpoints, tmp_path):
    shutil.copy(checkpoints["opt"] / "config.json", tmp_path)
    with pytest.raises(SetupError, match="has no tokenizer"):
        Tokenizer(Checkpoint.open(tmp_path))


def cut(stops, pieces):
    finder, sent = StopFinder(stops), []
    for piece in pieces:
        sent.append(finder.add(piece))
        if finder.found:
            break
    return [*sent, finder.flush()]


@given(st.lists(st.text("abc", min_size=1, max_size=4), max_size=3), st.lists(st.text("abc")))
def test_stops_do_not_depend_on_where_pieces_are_cut(stops, pieces):
    expected = text = "".join(pieces)
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
    assert "".join(cut(stops, pieces)) == "".join(cut(stops, [text])) == expected


def test_only_a_possible_stop_is_held_back():
    assert cut(["END"], ["a", "EN", "D!"]) == ["a", "", "", ""]
    assert cut(["END"], ["aE", "N", "Ex", "E"]) == ["a", "", "ENEx", "", "E"]


@pytest.mark.parametrize(
    ("stop", "options", "text"),
    [
        ("<s>", {}, "one"),
        ("e<s>t", {}, "on"),
        ("et", {}, "on"),
        ("<s>x", {}, "onetwo"),
        ("<s>t", {"include_stop": True}, "onet"),
        ("w", {"skip_special_tokens": False}, "one<s>t"),
    ],
)
def test_a_stop_string_matches_special_tokens_too(pair, stop, options, text):
    tokenizer, _ = pair
    spelled = [b"o", b"n", b"e", b"<s>", b"t", b"w", b"o"]
    request = Request([0], len(spelled))
    choice = Choice(request, tokenizer, [stop], continues=False, **options)
    while not choice.finish:
        token = tokenizer.token_bytes.index(spelled.pop(0))
        choice.add(Event(request, token, finish=None if spelled else "length"))
    assert choice.text == text
    assert choice.stop_string == (None if text == "onetwo" else stop)


@pytest.mark.parametrize(
    "config",
    [
        {"add_bos_token": False, "add_eos_token": True},
        {"legacy": True},
        {"add_prefix_space": False},
        {"split_special_tokens": True},
    ],
    ids=str,
)
def test_encoding_is_that_of_the_tokenizers_own_class(checkpoints, tmp_path, config):
    folder = with_config(checkpoints["llama"], tmp_path, **config)
    tokenizer, reference = Tokenizer(Checkpoint.open(folder)), AutoTokenizer.from_pretrained(folder)
    texts = [" Hello", "<s>Hello</s>world", "def f(<FILL_ME>): pass"] * 20
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(tokenizer.encode, texts)) == list(map(reference.encode, texts))


@pytest.fixture(params=["tokenizer.model", "tokenizer.json"])
def code_llama(request, checkpoints, tmp_path):
    """Its tokenizer, and each text's ids by sentencepiece, with which the model was trained."""
    folder = with_config(checkpoints["llama"], tmp_path, tokenizer_class="CodeLlamaTokenizer")
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    writer = transformers.CodeLlamaTokenizerFast.from_pretrained(folder)
    if request.param == "tokenizer.json":
        writer.save_pretrained(folder)
    suffix = pieces.encode("\n): pass")[len(pieces.encode("\n")) :]  # With no space before it.
    filled = [writer.prefix_id, *pieces.encode("def f("), writer.suffix_id, *suffix]
    return Tokenizer(Checkpoint.open(folder)), {
        "  Hello": [1, *pieces.encode("  Hello")],
        "<s>Hello</s>world": [1, 1, *pieces.encode("Hello"), 2, *pieces.encode("world")],
        "def f(<FILL_ME>): pass": [1, *filled, writer.middle_id],
        " a<FILL_ME>": [1, *pieces.encode(" a")],
    }


def test_filling_in_leaves_later_prompts_as_they_were(code_llama):
    tokenizer, expected = code_llama
    assert list(map(tokenizer.encode, expected)) == list(map(tokenizer.encode, expected))


def test_code_llama_encodes_as_sentencepiece_from_any_thread(code_llama):
    tokenizer, expected = code_llama
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(tokenizer.encode, [*expected] * 20)) == [*expected.values()] * 20


@pytest.mark.skipif(tokenizer_files.IS_VERSION_4, reason="Version 4's class has no such option")
def test_code_llama_cannot_go_without_its_prefix_space(checkpoints, tmp_path):
    config = {"tokenizer_class": "CodeLlamaTokenizer", "add_prefix_space": False}
    with pytest.raises(SetupError, match="add_prefix_space"):
        Tokenizer(Checkpoint.open(with_config(checkpoints["llama"], tmp_path, **config)))


def test_a_message_cannot_ask_code_llama_to_fill_in(checkpoints, tmp_path):
    folder = with_config(checkpoints["llama"], tmp_path, tokenizer_class="CodeLlamaTokenizer")
    tokenizer = Tokenizer(Checkpoint.open(folder))
    for content in ("a<FILL_ME>b", "a<FILL_ME>b<FILL_ME>c"):
        variables = {"conversation": [{"role": "user", "content": content}]}
        prompt = tokenizer.chat.encode(variables, tokenizer.chat.render(variables))
        assert content in "".join(map(tokenizer.spell, prompt))
        assert tokenizer.special_tokens.isdisjoint(prompt[1:])
    with pytest.raises(RequestError, match="tokenizer refuses"):
        tokenizer.encode(content)


def with_config(base, folder, **entries):
    shutil.copytree(base, folder, dirs_exist_ok=True)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    return folder


def test_other_threads_run_while_a_text_is_encoded(pair):
    tokenizer, _ = pair
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # Now a thread only gives up the interpreter lock of its own accord.
    try:
        thread = threading.Thread(target=tokenizer.encode, args=["Hello world. " * 20_000])
        thread.start()
        assert thread.is_alive()
    finally:
        sys.setswitchinterval(interval)
    thread.join()


@pytest.mark.parametrize("name", ["LlamaTokenizer", "LLaMATokenizer"])
def test_the_first_llama_loads_despite_its_blank_tokens(checkpoints, tmp_path, name):
    shutil.copytree(checkpoints["llama"], tmp_path, dirs_exist_ok=True)
    config = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "") | {"tokenizer_class": name}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    (tmp_path / "special_tokens_map.json").write_text("{}")
    tokenizer = Tokenizer(Checkpoint.open(tmp_path))
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert tokenizer.encode("Hello world") == reference.encode("Hello world", add_bos=True)
    assert tokenizer.special_tokens == {0, 1, 2}


@pytest.mark.parametrize("name", ["TokenizersBackend", "LlamaTokenizer"])
def test_files_of_transformers_5_keep_their_ids(checkpoints, tmp_path, monkeypatch, name):
    """Under version 5 this takes the way that version 4 needs, whose class exists in both."""
    monkeypatch.setattr(tokenizer_files, "IS_VERSION_4", True)
    source = with_config(checkpoints["llama"], tmp_path / "old", add_bos_token=False, legacy=True)
    writer = AutoTokenizer.from_pretrained(source, additional_special_tokens=["<|x|>"])
    writer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"backend": "tokenizers", "extra_special_tokens": ["<|x|>"], "add_prefix_space": None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": name}))
    text = "Hello<|x|>world</s> the"
    assert tokenizer_files.load_tokenizer(tmp_path).encode(text) == writer.encode(text)
