"""The runner contract for all four pairs. `pytest -m neuron` runs it on the real SDK."""

import math
import os

import pytest
import torch

from inf2serve.engine.request import Request, Sampling
from inf2serve.engine.scheduler import Scheduler
from inf2serve.runners.base import LibrarySampling, Row
from inf2serve.runners.neuron import cursor
from tests.runners.contract import Driver, RunnerContract, steady_clock
from tests.runners.neuron.support import LIBRARIES, POISON, compiling_in_process, load
from tests.support.checkpoints import make_checkpoint, reference_greedy, reference_logits

pytestmark = pytest.mark.timeout(3600)  # The real compiler is slow.

LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def answer(runner, prompts, samplings=None):
    """Run new requests, by slot, until each has had a result, and return those results."""
    cached, results = dict.fromkeys(prompts, 0), {}
    while cached:
        rows = [
            Row(slot, prompts[slot], start, len(prompts[slot]), len(prompts[slot]) - 1)._replace(
                sampling=(samplings or {}).get(slot, LibrarySampling())
            )
            for slot, start in cached.items()
        ]
        output = runner.step(rows)
        cached = {r.slot: end for r, end in zip(rows, output.reached, strict=True) if end < r.end}
        done = [row.slot for row in rows if row.slot not in cached]
        results |= zip(done, output.values.clone(), strict=True)
    return results


def exercise(driver):
    driver.join(driver.runner.abilities.num_slots - 1, 20)
    driver.advance(2)
    driver.join(0, 1)
    driver.advance(14)


class NeuronContract(RunnerContract):
    num_requests = 200

    @pytest.fixture(scope="class")
    @staticmethod
    def folder(awkward, pair):
        return awkward[pair[0]]

    @pytest.mark.parametrize("length", [15, 16, 17, 31, 32, 33])
    def test_prompts_at_the_edge_of_a_bucket(self, driver, length):
        driver.join(1, length)
        driver.advance(2)

    def test_a_short_prompt_beside_a_long_one_and_an_empty_slot(self, driver):
        driver.join(0, 2)
        driver.join(2, 60)
        for _ in range(4):
            driver.step()
        assert driver.answers[0] >= 3

    def test_nan_fails_one_request_and_never_reaches_the_next(self, driver):
        driver.join(0, 5)
        driver.advance()
        # The NaN lies beyond the bucket that the slot's next prompt will overwrite.
        tokens, cached = [*driver.draw(20), POISON], 0
        while cached < len(tokens):
            output = driver.runner.step([driver.row(0), Row(1, tokens, cached, 21, 20)])
            expected = reference_logits(driver.folder, driver.tokens[0])[-1]
            torch.testing.assert_close(output.values[0], expected, atol=driver.tolerance, rtol=0)
            driver.cached[0], cached = output.reached
            driver.tokens[0] += driver.draw(1)
        assert output.values[1].isnan().all()
        driver.join(1, 2)
        driver.advance(3)

    def test_the_caller_may_overwrite_the_logits(self, runner):
        with torch.inference_mode():
            output = runner.step([Row(0, list(range(4, 40)), 0, 36, 35)])
        assert not output.table.zero_().any()


class TestEveryPair(NeuronContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def runner(folder, library, pair):
        return load(folder, library, tp_degree=pair[1])


class TestLlamaOptions(NeuronContract):
    """The NKI kernel on NxD Inference, and speculation on transformers-neuronx."""

    @pytest.fixture(scope="class")
    @staticmethod
    def folder(awkward):
        return awkward["llama"]

    @pytest.fixture(scope="class")
    @staticmethod
    def runner(folder, library):
        option = {"nki_kernel": True} if library == "nxdi" else {"speculation": 3}
        return load(folder, library, tp_degree=2, **option)

    def test_drafts_near_the_end_of_the_cache_are_left_unrun(self, driver):
        driver.join(0, 61)
        driver.advance()
        row = driver.row(0)
        assert driver.run([row._replace(tokens=[*row.tokens, 9], end=63)]).reached == [62]


class TestSpeculation:
    @pytest.fixture(scope="class")
    @staticmethod
    def runners(awkward, library):
        if library == "nxdi":
            pytest.skip("refused on this library")
        return [load(awkward["llama"], library, tp_degree=2, speculation=k) for k in (0, 3)]

    @pytest.mark.parametrize("temperature", [0, 1])
    def test_it_halves_the_steps_and_changes_no_token(self, runners, temperature):
        # The text repeats these tokens in turn, and the model decides the order of the last two.
        biases = {token: 5000 - 50 * min(token - 7, 6) for token in range(7, 15)}
        sampling = Sampling(temperature, seed=1, logit_bias=biases, frequency_penalty=400)
        texts, steps = [], []
        for runner in runners:
            scheduler, by_step = Scheduler(runner, steady_clock()), []
            scheduler.add(Request([5, 6], 60, sampling))
            while not scheduler.is_idle:
                by_step.append([event.token for event in scheduler.step()])
            texts.append([token for tokens in by_step for token in tokens])
            steps.append(len(by_step))
        assert texts[0] == texts[1]
        assert steps[1] <= steps[0] / 2

    def test_a_draft_model_shares_the_cores(self, runners, awkward, library):
        folder = awkward["llama"]
        runner = load(folder, library, tp_degree=2, speculation=3, draft_model=str(folder))
        requests = [Request([5, 6 + i] * (1 + i), 30) for i in range(4)]
        events = list(Scheduler(runner, steady_clock()).run(requests))
        for request in requests:
            tokens = [event.token for event in events if event.request is request]
            assert tokens == reference_greedy(folder, request.prompt, 30)
        assert sum(event.accepted for event in events) == sum(e.drafted for e in events) > 40

    def test_a_lone_draft_does_not_widen_the_whole_batch(self, runners, awkward):
        driver = Driver(runners[1], awkward["llama"])
        for slot in range(3):
            driver.join(slot, 5)
        driver.advance()
        first, *others = map(driver.row, range(3))
        drafting = first._replace(tokens=[*first.tokens, 9], end=7)
        assert driver.run([drafting, *others]).reached == [6, 6, 6]


class TestJoiningAtTheCursor(NeuronContract):
    """OPT as it runs when prefills are dear, as they are for a large batch."""

    @pytest.fixture(autouse=True)
    def dear_prefills(self, monkeypatch):
        monkeypatch.setattr(cursor, "TOKENS_PER_DECODE", 2)

    @pytest.fixture(scope="class")
    @staticmethod
    def folder(awkward):
        return awkward["opt"]

    @pytest.fixture(scope="class")
    @staticmethod
    def runner(folder, library):
        if library == "nxdi":
            pytest.skip("it has no shared cursor")
        return load(folder, library, tp_degree=2)

    def test_a_short_prompt_joins_and_a_long_one_is_prefilled(self, driver, monkeypatch):
        monkeypatch.setattr(cursor, "TOKENS_PER_DECODE", 20)
        driver.join(0, 10)
        driver.advance()
        driver.join(1, 4)
        driver.step()
        assert driver.cached[1] == 1
        driver.join(2, 40)
        driver.step()
        assert (driver.cached[1], driver.cached[2]) == (4, 40)

    def test_the_cursor_never_runs_out(self, driver):
        for turn in range(30):  # Some request is always running, for several times the cache.
            driver.join(turn % 3, 3)
            driver.advance(6)
        assert min(driver.answers.values()) >= 6


class TestSamplingOnTheDevice:
    @pytest.fixture(scope="class", params=["opt", "llama"])
    @staticmethod
    def folder(request, awkward):
        return awkward[request.param]

    @pytest.fixture(scope="class")
    @staticmethod
    def runner(folder, library):
        return load(folder, library, tp_degree=2, on_device_sampling=True)

    def test_each_slot_draws_by_its_own_settings(self, runner, folder):
        prompts = {2: [5, 6, 7, 8], 0: [9, 10, 11], 1: [12]}
        samplings = {2: LibrarySampling(3, 1.0, 50.0), 1: LibrarySampling(100, 1e-3, 1.0)}
        draws = [answer(runner, prompts, samplings) for _ in range(40)]
        for slot, count in {2: 3, 0: 1, 1: 1}.items():
            best = reference_logits(folder, prompts[slot])[-1].topk(count).indices
            assert {int(draw[slot]) for draw in draws} == set(best.tolist())

    def test_top_p_keeps_the_token_that_reaches_it(self, runner, folder):
        best = reference_logits(folder, [5, 6])[-1].topk(4).indices
        nearly_even = {0: LibrarySampling(4, 0.375, 50.0)}
        draws = {int(answer(runner, {0: [5, 6]}, nearly_even)[0]) for _ in range(30)}
        assert draws == set(best[:2].tolist())

    @pytest.mark.parametrize(("top_p", "temperature"), [(0.0, 1.0), (1.0, 0.0), (1.0, 1e-5)])
    def test_next_to_nothing_means_greedy(self, runner, folder, top_p, temperature):
        token = answer(runner, {0: [5, 6]}, {0: LibrarySampling(9, top_p, temperature)})[0]
        assert [token] == reference_greedy(folder, [5, 6], 1)

    def test_the_last_token_of_a_padded_vocabulary_can_be_drawn(self, runner, folder):
        prompts = ([5, token] for token in range(4, 383))
        prompt = next(each for each in prompts if reference_greedy(folder, each, 1) == [382])
        assert answer(runner, {0: prompt})[0] == 382

    def test_greedy_decoding_agrees_with_transformers(self, runner, folder):
        tokens = [5, 6, 7]
        tokens.append(int(answer(runner, {1: tokens})[1]))
        for end in range(4, 40):
            tokens += runner.step([Row(1, tokens, end - 1, end, end - 1)]).values.tolist()
        assert tokens[3:] == reference_greedy(folder, tokens[:3], 37)

    def test_nan_is_marked_and_cleaned(self, runner, folder):
        results = answer(runner, {0: [5, 6], 1: [7] * 20 + [POISON]})
        assert [results[0], results[1]] == [*reference_greedy(folder, [5, 6], 1), -1]
        tokens = [5, 6, int(answer(runner, {1: [5, 6]})[1])]
        tokens += runner.step([Row(1, tokens, 2, 3, 2)]).values.tolist()
        assert tokens[2:] == reference_greedy(folder, [5, 6], 2)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        pytest.param({"amp": "f16"}, 0.1, id="f16"),
        pytest.param({"amp": "bf16"}, 0.8, id="bf16"),
        pytest.param({"quantize": "int8"}, 0.8, id="int8"),
        pytest.param({"batch_size": 1}, 1e-3, id="one slot"),
    ],
)
def test_settings_keep_the_logits_close(library, checkpoints, family, settings, tolerance):
    runner = load(checkpoints[family], library, tp_degree=2, **settings)
    exercise(Driver(runner, checkpoints[family], tolerance))
    logits = answer(runner, {0: [5, 6, 7]})[0]
    error = (logits - reference_logits(checkpoints[family], [5, 6, 7])[-1]).abs().max()
    assert math.isclose(error, 0, abs_tol=1e-3) == ("batch_size" in settings)  # It took effect.


@pytest.mark.parametrize(
    ("family", "config", "only_nxdi"),
    [
        (
            "llama",
            {"rope_theta": 500.0, "rope_scaling": LLAMA_3, "tie_word_embeddings": True},
            False,
        ),
        ("llama", {"num_key_value_heads": 1, "intermediate_size": 77}, False),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}, True),
        ("opt", {"activation_function": "gelu", "enable_bias": False, "ffn_dim": 77}, True),
        ("opt", {"hidden_size": 48, "word_embed_proj_dim": 48, "num_attention_heads": 3}, False),
    ],
    ids=["llama 3.2", "one kv head", "biased llama", "galactica", "padded heads"],
)
def test_other_layouts_agree_with_transformers(library, tmp_path, family, config, only_nxdi):
    if only_nxdi and library != "nxdi":
        pytest.skip("refused on this library")
    folder = make_checkpoint(tmp_path, family, **config)
    exercise(Driver(load(folder, library, tp_degree=2), folder))


def test_the_padding_of_the_vocabulary_is_never_drawn(library, tmp_path):
    # On NxD Inference, 15 logits of 0 pad it, and would be among the best half of the rest.
    folder = make_checkpoint(tmp_path, "opt", vocab_size=17, tie_word_embeddings=False)
    runner = load(folder, library, tp_degree=2, on_device_sampling=True)
    prompt = min(
        ([5, n] for n in range(17)), key=lambda p: reference_logits(folder, p)[-1].median()
    )
    best = reference_logits(folder, prompt)[-1].topk(8)
    assert best.values[-1] < 0
    draws = {
        int(answer(runner, {0: prompt}, {0: LibrarySampling(8, 1.0, 50.0)})[0]) for _ in range(99)
    }
    assert draws == set(best.indices.tolist())


def test_int8_takes_biases_that_need_padding(library, tmp_path):
    sizes = {"hidden_size": 48, "word_embed_proj_dim": 48, "num_attention_heads": 3, "ffn_dim": 77}
    folder = make_checkpoint(tmp_path, "opt", **sizes)
    exercise(Driver(load(folder, library, tp_degree=2, quantize="int8"), folder, tolerance=0.8))


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize(("batch_size", "degree"), [(1, 4), (2, 8), (3, 12), (4, 24)])
def test_every_slot_has_the_whole_vocabulary_at_any_size(
    host, awkward, family, name, batch_size, degree
):
    os.environ["STANDIN_CORES"] = "24"
    with compiling_in_process():
        runner = load(awkward[family], name, batch_size=batch_size, tp_degree=degree)
    driver = Driver(runner, awkward[family])
    for slot in range(batch_size):
        driver.join(slot, 4)
        driver.tokens[slot] = [5, 6, 7, 8]
    driver.advance(3)
