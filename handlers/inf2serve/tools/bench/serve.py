"""`bench serve`: a server under load, in the fields of `vllm bench serve`."""

import asyncio
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate, pairwise
from pathlib import Path
from random import Random
from statistics import pstdev

from inf2serve.errors import SetupError
from inf2serve.tools.bench.load import Conversation, Endpoint, Outcome, Pace, run_load
from inf2serve.tools.bench.traffic import Traffic
from inf2serve.tools.report import Report, Result, progress, summarize, table, versions

METRICS = ("ttft", "tpot", "itl", "e2el")
STATISTICS = ("mean", "median", "std", "p90", "p95", "p99")
TOTALS = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "unsent": "Turns not sent after a failure",
    "duration": "Duration, s",
    "total_input_tokens": "Input tokens",
    "total_cached_tokens": "Cached input tokens",
    "cached_percent": "Cached, % of input",
    "total_output_tokens": "Output tokens",
    "mean_concurrency": "Mean concurrency",
    "max_concurrent_requests": "Peak concurrency",
    "request_throughput": "Requests/s",
    "request_goodput": "Goodput, requests/s",
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "Total tokens/s",
    "cost_per_million_output_tokens": "Cost per million output tokens",
    "cost_per_million_tokens": "Cost per million tokens, in and out",
}
FORMULAS = """\
TTFT = request due -> first text. E2EL = request due -> finish_reason.
TPOT = (E2EL - TTFT) / (output tokens - 1), which guidellm calls ITL.
ITL = the gap between two events with text; one event may hold several tokens.
Throughput = completed requests, or their tokens as `usage` counts them, / duration."""
GOODPUT_FORMULA = "Goodput = completed requests within every limit / duration."
COST_FORMULA = "Cost = hourly price x 1,000,000 / (3,600 x tokens/s)."
WORTHWHILE_GAIN = 1.1
"""A sweep ends after two stages that have not multiplied the best throughput by this."""


def parse_goodput(limits: Sequence[str]) -> dict[str, float]:
    parsed = {}
    for limit in limits:
        if not (match := re.fullmatch(r"(ttft|tpot|e2el):(\d+\.?\d*)", limit.strip().lower())):
            raise SetupError(f"--goodput takes ttft:MS, tpot:MS or e2el:MS, not {limit!r}")
        parsed[match[1]] = float(match[2])
    return parsed


def bench_serve(
    endpoint: Endpoint,
    traffic: Traffic,
    dataset: Sequence[Conversation],
    paces: Sequence[Pace] | None,
    label: str | None,
    json_path: Path | None,
) -> Report:
    """Run one stage for each pace, or with None sweep the concurrency."""
    random = Random(traffic.seed)

    def send(task: str, work: list[Conversation], pace: Pace, outcomes: list[Outcome]) -> None:
        def record(outcome: Outcome) -> None:
            outcomes.append(outcome)
            for _ in range(1 + outcome.num_unsent):
                advance()

        with progress(task, sum(each.num_requests for each in work)) as advance:
            asyncio.run(run_load(endpoint, work, pace, record, random))

    def measure() -> Iterator[Result]:
        for pace in paces or sweep(report.results, traffic.num_prompts):
            outcomes: list[Outcome] = []
            work = traffic.conversations(endpoint, dataset, traffic.num_prompts, random)
            try:
                send(f"Sending at {_name(asdict(pace))}", work, pace, outcomes)
            finally:  # An interrupted stage is reported on the requests that had ended.
                if outcomes:
                    yield asdict(pace) | figures(outcomes, traffic)

    if traffic.num_warmups:
        warmups: list[Outcome] = []
        work = traffic.conversations(endpoint, dataset, traffic.num_warmups, random)
        work = [Conversation(each.request([])) for each in work]
        send("Warming up", work, Pace(paces[0].max_concurrency if paces else 1), warmups)
        # A 400 may be about that one entry of a user's file, which its stage will then report.
        if all(each.error and not (dataset and each.status == 400) for each in warmups):
            url = endpoint.url(work[0].body)
            raise SetupError(f"The warm-up request to {url} failed: {warmups[0].error}")
    device = f"{label or 'an unnamed device'}, behind {endpoint.base_url}"
    settings = asdict(traffic) | {"goodput": traffic.goodput or None, "chat": endpoint.chat or None}
    report = Report("bench serve", endpoint.model, device, versions("aiohttp"), settings)
    report.publish(measure(), _render, json_path)
    return report


def sweep(stages: Sequence[Result], most: int) -> Iterator[Pace]:
    """Double the concurrency while that pays. `stages` gains each stage's result as it ends."""
    for doublings in range(most.bit_length()):
        yield Pace(2**doublings)
        speeds = [stage["output_throughput"] for stage in stages]
        if not stages[-1]["completed"]:
            return
        if len(speeds) > 2 and max(speeds[-2:]) < WORTHWHILE_GAIN * max(speeds[:-2]):
            return
    print(
        f"Throughput may still be rising, but the sweep has only {most} prompts; "
        "raise --num-prompts to go further",
        file=sys.stderr,
    )


def figures(outcomes: Sequence[Outcome], traffic: Traffic) -> Result:
    done = [outcome for outcome in outcomes if not outcome.error]
    duration = max(each.ended for each in outcomes) - min(each.began for each in outcomes)
    inputs = sum(outcome.input_tokens for outcome in done)
    outputs = sum(outcome.output_tokens for outcome in done)
    result: Result = {
        "completed": len(done),
        "failed": len(outcomes) - len(done),
        "errors": dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
        "duration": duration,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "mean_concurrency": sum(outcome.e2el_s for outcome in outcomes) / duration,
        "max_concurrent_requests": _peak_concurrency(outcomes),
        "request_throughput": len(done) / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }
    if unsent := sum(outcome.num_unsent for outcome in outcomes):
        result["unsent"] = unsent
    if cached := [each.cached_tokens for each in done if each.cached_tokens is not None]:
        result["total_cached_tokens"] = sum(cached)
        result["cached_percent"] = 100 * sum(cached) / max(inputs, 1)
    if traffic.goodput:
        good = sum(_is_good(outcome, traffic.goodput) for outcome in done)
        result["request_goodput"] = good / duration
    if traffic.hourly_price is not None and outputs:
        cost = traffic.hourly_price * duration / 3600
        result["cost_per_million_output_tokens"] = 1e6 * cost / outputs
        result["cost_per_million_tokens"] = 1e6 * cost / (inputs + outputs)
    for metric in METRICS:
        if values := [value for outcome in done for value in _milliseconds(outcome, metric)]:
            summary = summarize(values, (50, 90, 95, 99))
            summary |= {"mean": summary["average"], "median": summary["p50"], "std": pstdev(values)}
            result |= {f"{name}_{metric}_ms": summary[name] for name in STATISTICS}
    return result


def _peak_concurrency(outcomes: Sequence[Outcome]) -> int:
    changes = [change for each in outcomes for change in [(each.began, 1), (each.ended, -1)]]
    return max(accumulate(change for _, change in sorted(changes)))


def _milliseconds(outcome: Outcome, metric: str) -> list[float]:
    if metric == "itl":
        return [1000 * (later - earlier) for earlier, later in pairwise(outcome.texts_at)]
    seconds = {"ttft": outcome.ttft_s, "tpot": outcome.tpot_s, "e2el": outcome.e2el_s}[metric]
    return [] if seconds is None else [1000 * seconds]


def _is_good(outcome: Outcome, limits: Mapping[str, float]) -> bool:
    return all(ms <= limits[metric] for metric in limits for ms in _milliseconds(outcome, metric))


def _name(pace: Result) -> str:
    rate, limit = pace["request_rate"], pace["max_concurrency"]
    return ", ".join(
        filter(None, [rate and f"{rate:g} requests/s", limit and f"concurrency {limit}"])
    )


def _render(report: Report) -> str:
    stages = report.results
    totals = [
        [title, *(stage.get(key) for stage in stages)]
        for key, title in TOTALS.items()
        if any(key in stage for stage in stages)
    ]
    latencies = [
        [metric.upper(), _name(stage), *(stage.get(f"{each}_{metric}_ms") for each in STATISTICS)]
        for metric in METRICS
        for stage in stages
    ]
    notes = [
        f"{count} failed at {_name(stage)}: {error}"
        for stage in stages
        for error, count in stage["errors"].items()
    ]
    notes.append(FORMULAS)
    if report.settings["goodput"]:
        notes.append(GOODPUT_FORMULA)
    if report.settings["hourly_price"] is not None:
        notes.append(COST_FORMULA)
    return "\n\n".join(
        [
            table(["Load", *map(_name, stages)], totals),
            table(["Latency, ms", "Load", *STATISTICS], latencies),
            "\n".join(notes),
        ]
    )
