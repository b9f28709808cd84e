"""`doctor --deep`, on the stand-in for the SDK."""

import json
import socket
import sys
from pathlib import Path

import pytest

from inf2serve.checkpoint import Checkpoint
from inf2serve.checkpoint.families import FAMILIES
from inf2serve.config import Settings
from inf2serve.errors import SetupError
from inf2serve.runners.neuron import cores
from inf2serve.tools.doctor import attempt, host, tiny_model, trials
from inf2serve.tools.doctor.redaction import redact
from tests.runners.neuron import support
from tests.support import processes
from tests.support.server import free_address

# In place of a trial: each family but the last goes wrong in its own way, with the long bucket.
PLANTED = """
import json, os, pathlib, signal, time
def note(**entry):
    with open("journal.jsonl", "a") as journal:
        print(json.dumps(entry | {"at": time.time()}), file=journal)
job = json.loads(pathlib.Path("job.json").read_text())
family = job["family"] if job["settings"]["max_length"] > 128 else None
note(step="compile")
print("\\x1b[31m``` token:", os.environ.get("HF_TOKEN"), "https://me:hunter2@example.com")
if family == "opt":
    os.kill(os.getpid(), signal.SIGTERM)
if family == "llama":
    time.sleep(60)
if family == "mistral":
    pathlib.Path("log-neuron-cc.txt").write_text("noise\\n[NCC_ITEN404] tensorizer error\\nnoise")
    note(outcome="FAILED", finding="a | b")
else:
    note(outcome="ok", finding="fine")
"""
HANGING_TRIAL = """
import pathlib, time
from inf2serve.tools.doctor import attempt
attempt.attempt = lambda *_: pathlib.Path("is-hanging").touch() or time.sleep(600)
attempt.main()
"""
DOCTOR = f"""
import sys
from inf2serve.tools.doctor import trials
trials.COMMAND = [sys.executable, "-c", {HANGING_TRIAL!r}]
trials.run_trial(trials.Trial("opt", "opt", {{}}, 128), 600)
"""


@pytest.fixture
def deep(tool, tmp_path, monkeypatch):
    """Returns the exit status, each trial's result by name, and the report."""
    monkeypatch.setattr(host, "_check_pins", lambda library: "whatever is installed")
    monkeypatch.setattr(host.machine, "check_java", lambda: "17")
    monkeypatch.chdir(tmp_path)

    def run(*options, **settings):
        port = ["--port", free_address().port]
        status = tool("doctor", "--deep", *tool.config(**settings), *port, *options)
        results = {each["check"]: each for each in tool.results if "seconds" in each}
        return status, results, Path("inf2serve-doctor.md").read_text()

    return run


@pytest.fixture
def standin(tmp_path, monkeypatch):
    with support.standin_sdk(tmp_path), monkeypatch.context() as patch:
        patch.setattr(cores, "take_inventory", lambda: cores.Inventory((cores.Chip(2, ()),)))
        yield tmp_path


def test_it_goes_on_past_a_crash_a_hang_and_an_error(deep, monkeypatch):
    monkeypatch.setattr(trials, "COMMAND", [sys.executable, "-u", "-S", "-c", PLANTED])
    monkeypatch.setattr(trials, "GRACE_S", 2)
    monkeypatch.setenv("HF_TOKEN", "a-private-token")
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", "s3://bucket/cache?signature=a-signature")
    status, results, report = deep("--timeout", 1.9, device="cpu")

    outcomes = dict.fromkeys(FAMILIES, "ok") | {"opt": "CRASHED", "llama": "HUNG"}
    for family, outcome in (outcomes | {"mistral": "FAILED"}).items():
        assert results[f"{family}, 4096 tokens"]["outcome"] == outcome
        assert (f"{family}, 128 tokens" in results) == (outcome != "ok")
    assert results["llama, 4096 tokens"]["seconds"]["compile"] > 1
    assert status == 1 and "3 problem(s) found." in report and "had not finished" not in report
    assert "At compile: the process ended: Terminated" in report and r"a \| b" in report
    assert "errors:\n\n    [NCC_ITEN404] tensorizer error\n\n" in report
    assert "\n    ``` token: None https://[hidden]@example.com" in report and "\x1b" not in report
    assert "NEURON_COMPILE_CACHE_URL s3://bucket/cache?[hidden]" in report
    assert "\n    torch 2." in report


def test_a_real_trial_reports_the_compilers_error(deep, standin):
    (standin / "fail-1").write_text("[NCC_ITEN404] Internal tensorizer error")
    status, results, report = deep("--only", "int8", device="neuron", neuron_graphs="stock")
    (result,) = results.values()
    assert status == 1 and result["outcome"] == "FAILED"
    assert list(result["seconds"]) == ["prepare", "compile"]
    assert "[NCC_" in result["finding"] and "The compiler's errors:" in report
    assert "ran on an emulator" in report and not (standin / "cache").exists()


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [({}, "ok"), ({"speculation": 3}, "skipped"), ({"amp": "f32"}, "WRONG")],
)
def test_a_model_is_checked_against_transformers(standin, monkeypatch, settings, outcome):
    monkeypatch.chdir(standin)
    if outcome == "WRONG":
        import standin_device

        monkeypatch.setattr(standin_device, "rms_norm", lambda x, weight, eps: x * weight)
    sizes = {"batch_size": 2, "max_length": 32, "tp_degree": 2, "neuron_graphs": "stock"}
    with support.compiling_in_process():
        found = attempt.attempt("llama", Settings(device="neuron", **sizes, **settings), standin)
    assert found[0] == outcome, found
    if outcome != "skipped":
        steps = [json.loads(line)["step"] for line in Path(trials.JOURNAL).read_text().splitlines()]
        assert tuple(steps) == trials.STEPS[1:]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_has_a_tiny_model_with_room_for_the_long_bucket(tmp_path, name):
    if not tiny_model.is_known_to_transformers(name):
        pytest.skip("this transformers is older than the family")
    tiny_model.make_tiny_model(name, tmp_path)
    model = Checkpoint.open(tmp_path).architecture
    assert model.max_positions == trials.LONG and model.num_parameters < 4e6


def test_nxd_inference_is_tried_with_both_kinds_of_graph(standin):
    def kinds(**settings):
        planned = trials.plan_trials({"device": "neuron"} | settings, "int8")
        return [trial.settings.get("neuron_graphs") for trial in planned]

    assert kinds() == ["step", "stock"] and kinds(neuron_graphs="stock") == ["stock"]
    assert kinds(neuron_library="transformers-neuronx") == [None]
    with pytest.raises(SetupError, match="They are: opt, step graphs, 4096 tokens;"):
        trials.plan_trials({"device": "neuron"}, "gpt")


def test_without_an_sdk_it_still_writes_a_report(deep, monkeypatch):
    monkeypatch.setattr(host.sdk.Package, "problem", lambda package: f"{package.name} is absent")
    status, results, report = deep(device="neuron")
    assert status == 1 and not results and "is absent" in report and "None was run." in report


def test_its_options_are_refused_without_it(tool):
    assert tool("doctor", "--only", "opt") == 2


def test_secrets_and_names_are_hidden_but_versions_are_not(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wJalr/XUtnFEMI")
    monkeypatch.setenv("DISABLE_NUMERIC_CC_TOKEN", "1")
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "ip-10-0-1-2")
    text = f"wJalr/XUtnFEMI hf_{'a' * 34} AKIA{'B' * 16} Bearer abc /home/ada/x ip-10-0-1-2:7"
    assert redact(text) == "[hidden] [hidden] [hidden] Bearer [hidden] ~/x [host]:7"
    assert redact("2.23.1.0+3b61 /home/adam") == "2.23.1.0+3b61 /home/adam"


def test_a_trial_ends_with_the_doctor_and_so_frees_its_cores(tmp_path):
    with processes.start(sys.executable, "-c", DOCTOR, env={"TMPDIR": tmp_path}) as doctor:
        doctor.wait_for(lambda: any(tmp_path.glob("*/is-hanging")))
        doctor.process.terminate()
        processes.wait_for(lambda: not doctor.family(), timeout_s=20)
