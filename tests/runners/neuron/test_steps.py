"""The step graphs' own code, sharded. `pytest -m neuron` runs it on the real NxD Inference."""

from collections import Counter, defaultdict
from dataclasses import replace
from unittest import mock

import pytest
import torch

from inf2serve.checkpoint import Checkpoint
from inf2serve.config import Settings
from inf2serve.engine.request import Request, Sampling
from inf2serve.engine.scheduler import Scheduler
from inf2serve.runners.base import Row
from inf2serve.runners.neuron.step import blueprint
from inf2serve.tools.bench.timing import TimedBatch, Workload
from inf2serve.tools.subject import Subject
from inf2serve.tools.verify.verdict import verify
from tests.runners.contract import Driver, steady_clock
from tests.runners.neuron.support import POISON, SETTINGS, load_steps
from tests.runners.neuron.test_contract import NeuronContract, exercise
from tests.runners.pytorch.test_adapters import BASES, make_adapters
from tests.support.checkpoints import make_checkpoint, reference_greedy, reference_logits

pytestmark = pytest.mark.timeout(3600)  # The real compiler is slow.

PROMPT = [5, 6, 7, 8, 9, 10] * 2
SAMPLINGS = [
    Sampling(),
    Sampling(1, seed=1),
    Sampling(3, top_p=0.9, seed=2),
    Sampling(2, top_k=5, min_p=0.1, seed=3),
    Sampling(2, top_k=100, seed=4),
    Sampling(1, typical_p=0.9, seed=5),
    Sampling(1, seed=6, frequency_penalty=1, repetition_penalty=1.2),
    Sampling(logit_bias={9: 100}),
    Sampling(1, seed=7, min_tokens=5),
]


class TestContract(NeuronContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def runner(folder, nxdi, pair):
        return load_steps(folder, tp_degree=pair[1], speculation=4)

    def test_nan_fails_one_request_and_never_reaches_the_next(self, driver):
        """The NaN is in the first row, and in a chunk that is not its prompt's last."""
        scheduler, draw = Scheduler(driver.runner), driver.draw
        first = Request([*draw(5), POISON], 5)
        chunked = Request([*draw(3), POISON, *draw(56)], 2, logprobs=0, score_prompt=True)
        good = [Request(draw(length), 6) for length in (4, 2, 9, 3)]
        events = list(scheduler.run([first, good[0], chunked, *good[1:]]))
        for request in (first, chunked):
            assert [event.finish for event in events if event.request is request] == ["error"]
        for request in good:
            tokens = [event.token for event in events if event.request is request]
            assert tokens == reference_greedy(driver.folder, request.prompt, 6)

    def test_verify_passes(self, nxdi, checkpoints, pair):
        settings = Settings(
            **SETTINGS | {"neuron_graphs": "step", "tp_degree": pair[1], "speculation": 4}
        )
        subject = Subject(pair[0], Checkpoint.open(checkpoints[pair[0]]), settings)
        assert verify(subject, new_tokens=6).extras["passed"]


class Recorder:
    """Counts a runner's calls by the kind of graph."""

    def __init__(self, runner):
        self.kinds, self._call = Counter(), runner._device.call
        runner._device.call = self

    def __call__(self, shape, inputs):
        self.kinds[shape.kind] += 1
        return self._call(shape, inputs)


class InTurn(Scheduler):
    def _may_run_ahead(self, launched):
        return False


def generate(scheduler, requests):
    events = defaultdict(list)
    for event in scheduler.run(requests):
        assert not event.error
        events[event.request].append(event)
    return [events[request] for request in requests]


def texts(scheduler, requests):
    return [[event.token for event in events] for events in generate(scheduler, requests)]


class TestEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(checkpoints):
        return checkpoints["llama"]

    @pytest.fixture(scope="class")
    @staticmethod
    def loaded(folder, nxdi):
        """It has few candidates, so that the host often has to finish a draw."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(blueprint, "DEVICE_TOP_K", 24)
            options = {"batch_size": 5, "spare_slots": 2, "neuron_cc_flag": "-O1"}
            runner = load_steps(folder, tp_degree=2, draft_model=str(folder), **options)
            yield runner, runner.abilities, runner.draft_runner, Recorder(runner)

    @pytest.fixture
    def runner(self, loaded):
        """It does not speculate, unless a test restores its abilities."""
        runner, abilities, _, recorder = loaded
        runner.abilities, runner.draft_runner = replace(abilities, max_draft=0), None
        recorder.kinds.clear()
        return runner

    @pytest.fixture
    def calls(self, loaded):
        return loaded[3].kinds

    @pytest.fixture(scope="class")
    @staticmethod
    def requests():
        return [Request(PROMPT, 30, each, frozenset({2}), logprobs=2) for each in SAMPLINGS]

    @pytest.fixture(scope="class")
    @staticmethod
    def alone(loaded, requests):
        runner = loaded[0]
        runner.abilities = replace(runner.abilities, max_draft=0)
        return [generate(InTurn(runner), [request])[0] for request in requests]

    def test_scores_are_the_models_own(self, alone, folder):
        for events in alone:
            tokens = [event.token for event in events]
            expected = reference_logits(folder, PROMPT + tokens).log_softmax(1)[len(PROMPT) - 1 :]
            for event, logprobs in zip(events, expected, strict=False):
                assert event.score.logprob == pytest.approx(float(logprobs[event.token]), abs=1e-3)
                assert [token for token, _ in event.score.top] == logprobs.topk(2).indices.tolist()

    @pytest.mark.parametrize("drafts", ["none", "lookup", "model"])
    def test_batching_running_ahead_and_drafting_change_no_token(
        self, alone, runner, loaded, requests, calls, drafts
    ):
        if drafts != "none":
            runner.abilities = loaded[1]
            runner.draft_runner = loaded[2] if drafts == "model" else None
        together = generate(Scheduler(runner, steady_clock()), requests)
        assert [[e.token for e in each] for each in together] == [
            [e.token for e in each] for each in alone
        ]
        assert bool(calls["verify"]) == (drafts != "none")

    def test_a_draft_model_that_is_always_right_saves_most_steps(
        self, runner, loaded, folder, calls
    ):
        runner.abilities, runner.draft_runner = loaded[1:3]
        [tokens] = texts(Scheduler(runner, steady_clock()), [Request([5, 6], 60)])
        assert tokens == reference_greedy(folder, [5, 6], 60)
        assert calls["decode"] + calls["verify"] < 22

    def test_no_more_is_drafted_than_a_batch_can_verify(self, runner, loaded):
        runner.abilities, runner.draft_runner = loaded[1:3]
        assert [runner.abilities.longest_draft(rows) for rows in range(7)] == [0, 7, 3, 3, 3, 3, 0]
        launch, lost = runner.launch, []

        def watched(rows):
            step = launch(rows)
            lost.extend(row.end - end for row, end in zip(rows, step.reached, strict=True))
            return step

        with mock.patch.object(runner, "launch", watched):
            texts(Scheduler(runner, steady_clock()), [Request([5 + i], 30) for i in range(3)])
        assert not any(lost)

    def test_drafting_goes_on_if_a_launch_waits_for_the_device(self, runner, loaded, calls):
        runner.abilities, runner.draft_runner = loaded[1:3]
        [events] = generate(Scheduler(runner, calls.total), [Request([5, 6], 60)])
        assert sum(event.accepted for event in events) > 40

    def test_plain_requests_move_no_logits_and_waste_no_step(self, runner, calls):
        texts(Scheduler(runner), [Request(PROMPT, 20), Request([9], 20, Sampling(1, top_k=9))])
        assert (calls["logits"], calls["decode"]) == (0, 19)

    def test_the_benchmark_times_the_path_that_serves(self, runner, calls):
        timing = TimedBatch(runner, Workload(3, 40, 6), Settings()).time()
        assert (timing.decoded, calls["decode"], calls["logits"]) == (15, 5, 0)

    def test_a_row_that_needs_the_host_does_not_slow_the_others(self, runner):
        plain, slow = Request([5], 20), Request([6], 20, Sampling(5, seed=0, presence_penalty=1))
        scheduler = Scheduler(runner)
        for request in (plain, slow):
            scheduler.add(request)
        steps = [[event.request for event in scheduler.step()] for _ in range(21)]
        assert [each.count(plain) for each in steps] == [0] + [1] * 20

    def test_a_prompt_is_scored_without_moving_logits(self, runner, folder, calls):
        prompt = list(range(20, 70))
        request = Request(prompt, 1, logprobs=3, score_prompt=True)
        [[event]] = generate(Scheduler(runner), [request])
        expected = reference_logits(folder, prompt).log_softmax(1)
        for score, token, logprobs in zip(
            event.prompt_scores, prompt[1:], expected[:-1], strict=True
        ):
            assert score.logprob == pytest.approx(float(logprobs[token]), abs=1e-3)
            assert [token for token, _ in score.top] == logprobs.topk(3).indices.tolist()
        assert not calls["logits"]

    def test_idle_conversations_survive_being_moved_out_of_the_way(self, runner, folder, calls):
        scheduler = Scheduler(runner)
        chats = [[10 + number] * 18 for number in range(7)]
        for turn in range(3):
            for chat in chats:
                [events] = generate(scheduler, [Request(list(chat), 3)])
                assert events[0].cached_tokens == (len(chat) - 2 if turn else 0)
                assert [event.token for event in events] == reference_greedy(folder, chat, 3)
                chat += [*(event.token for event in events), 40]
        assert calls["copy"]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        pytest.param({"amp": "f16"}, 0.1, id="f16"),
        pytest.param({"amp": "bf16"}, 0.8, id="bf16"),
        pytest.param({"quantize": "int8"}, 0.8, id="int8"),
        pytest.param({"batch_size": 1, "prefix_reuse": False}, 1e-3, id="one slot"),
    ],
)
def test_settings_keep_the_logits_close(nxdi, checkpoints, family, settings, tolerance):
    runner = load_steps(checkpoints[family], tp_degree=2, speculation=0, **settings)
    exercise(Driver(runner, checkpoints[family], tolerance))
    logits = runner.step([Row(0, [5, 6, 7], 0, 3, 2)]).values[0]
    is_exact = torch.allclose(
        logits, reference_logits(checkpoints[family], [5, 6, 7])[-1], atol=1e-3
    )
    assert is_exact == ("batch_size" in settings)  # It took effect.


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LAYOUTS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "one kv head": (
        "llama",
        {"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 48},
    ),
    "three kv heads": (
        "llama",
        {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48},
    ),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("llama", {"rope_scaling": YARN, "max_position_embeddings": 64}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "galactica": ("opt", {"activation_function": "gelu", "enable_bias": False, "ffn_dim": 77}),
    "opt-350m": ("opt", {"word_embed_proj_dim": 32, "do_layer_norm_before": False}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_agrees_with_transformers(nxdi, tmp_path, name):
    family, config = LAYOUTS[name]
    folder = make_checkpoint(tmp_path, family, **config)
    exercise(Driver(load_steps(folder, tp_degree=2, batch_size=2), folder))


@pytest.mark.parametrize("family", BASES)
def test_adapters_share_a_batch_and_equal_peft(nxdi, tmp_path, family):
    base = make_checkpoint(tmp_path / "base", family, **BASES[family])
    adapters = make_adapters(tmp_path, base)
    runner = load_steps(base, tp_degree=2, batch_size=4, adapters=adapters, speculation=0)
    assert runner.abilities.adapters == tuple(adapters)
    # A bias of nothing sends a request through the logits graph.
    requests = [
        Request(range(4, 44), 4, Sampling(logit_bias=bias), logprobs=0, adapter=number)
        for bias in ({}, {9: 0.0})
        for number in range(4)
    ]
    for request, events in zip(requests, generate(Scheduler(runner), requests), strict=True):
        folder = [base, *adapters.values()][request.adapter]
        tokens = [*request.prompt, *(event.token for event in events)]
        expected = reference_logits(folder, tokens)[-5:-1].log_softmax(1).max(1)
        assert tokens[-4:] == expected.indices.tolist()
        logprobs = [event.score.logprob for event in events]
        assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-3)
