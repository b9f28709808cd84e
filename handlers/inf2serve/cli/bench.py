"""`inf2serve bench`."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from inf2serve.cli import tool_options as tool
from inf2serve.cli.options import Config, Model
from inf2serve.cli.tool_options import positive
from inf2serve.errors import SetupError

bench = typer.Typer(help="Measure the engine, or a server over HTTP.", no_args_is_help=True)

BATCH_SIZES = [1, 2, 4, 8, 16, 32]
NUM_PROMPTS, INPUT_LEN = 64, 128

Charts = Annotated[
    Path | None, typer.Option(metavar="DIR", file_okay=False, help="Draw charts there.")
]


@bench.command()
def batch(
    model: Model,
    config: Config = None,
    batch_size: Annotated[
        list[int], typer.Option("--batch-size", "-b", min=1, help="Repeat it for each size.")
    ] = BATCH_SIZES,
    sequence_length: tool.SequenceLength = 10,
    decode_length: tool.DecodeLength = 8,
    warmups: tool.Warmups = 1,
    runs: tool.Runs = 10,
    temperature: tool.Temperature = None,
    top_k: tool.TopK = None,
    top_p: tool.TopP = None,
    json: tool.Json = None,
) -> None:
    """Prefill and decode, by batch size."""
    from inf2serve.tools.bench.batch import bench_batch
    from inf2serve.tools.subject import Subject

    tool.show_loading()
    subject = Subject.open(model, config, temperature=temperature, top_k=top_k, top_p=top_p)
    report = bench_batch(subject, batch_size, sequence_length, decode_length, warmups, runs, json)
    if all("error" in result for result in report.results):
        raise typer.Exit(1)


@bench.command()
def length(
    model: Model,
    config: Config = None,
    inc_length: Annotated[int, typer.Option(min=1, help="The step between prompt lengths.")] = 512,
    max_length: Annotated[
        int | None,
        typer.Option(min=3, help="Prompt plus output. Default: the config's, else up to 4096."),
    ] = None,
    new_tokens: Annotated[int | None, typer.Option(min=2, help="Default: --inc-length.")] = None,
    batch_size: tool.BatchSize = None,
    warmups: tool.Warmups = 1,
    runs: tool.Runs = 1,
    charts: Charts = None,
    json: tool.Json = None,
) -> None:
    """First-token time, latency and throughput, by prompt length."""
    from inf2serve.tools.bench.length import bench_length
    from inf2serve.tools.subject import Subject

    if charts:
        with tool.tools_extra():
            from inf2serve.tools.bench.charts import Sweep, draw
        charts.mkdir(parents=True, exist_ok=True)
    tool.show_loading()
    subject, new_tokens = Subject.open(model, config), new_tokens or max(2, inc_length)
    report = bench_length(
        subject, inc_length, max_length, new_tokens, batch_size, warmups, runs, json
    )
    if all("error" in result for result in report.results):
        raise typer.Exit(1)
    if charts:
        sweep = Sweep.model_validate(report, from_attributes=True)
        print("\nWrote", *draw({Path(model).name: sweep}, charts))


@bench.command()
def chart(
    files: Annotated[list[Path], typer.Argument(help="From --json of `length` or of `serve`.")],
    charts: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="Where to draw them.")
    ] = Path(),
) -> None:
    """Draw several length sweeps together, or several load sweeps."""
    with tool.tools_extra():
        from inf2serve.tools.bench.charts import draw, read_results, read_sweeps
        from inf2serve.tools.bench.load_chart import LoadSweep, draw_load, is_load_sweep

    if is_load_sweep(files[0]):
        print("Wrote", draw_load(read_results(files, LoadSweep, "bench serve"), charts))
    else:
        print("Wrote", *draw(read_sweeps(files), charts))


@bench.command()
def serve(
    url: Annotated[str, typer.Argument(metavar="URL", help="A server's root or OpenAI base URL.")],
    model: Annotated[str | None, typer.Option(help="Default: the URL's, or the only one.")] = None,
    dataset: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Prompts or chats to replay: .txt, JSONL or ShareGPT."),
    ] = None,
    max_turns: Annotated[int | None, typer.Option(min=1, help="Of each chat in FILE.")] = None,
    cache_salt: Annotated[
        bool, typer.Option(help="Keep each pass over FILE from reusing the last one's cache.")
    ] = True,
    chat: Annotated[bool, typer.Option("--chat", help="Send plain prompts as chats.")] = False,
    num_prompts: Annotated[
        int | None,
        typer.Option(min=1, help=f"Prompts or chats in each stage. Default: up to {NUM_PROMPTS}."),
    ] = None,
    input_len: Annotated[
        int | None, typer.Option(min=1, help=f"Tokens of a random prompt. Default: {INPUT_LEN}.")
    ] = None,
    output_len: Annotated[
        int | None, typer.Option(min=1, help="New tokens. Default: 64, or FILE's own, else 256.")
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Double the concurrency until throughput levels off.")
    ] = False,
    max_concurrency: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Repeat it for more stages. Default: 8, unless there is a rate."),
    ] = None,
    request_rate: Annotated[
        list[float] | None,
        typer.Option(callback=positive, help="Arrivals a second. Repeat it for more stages."),
    ] = None,
    burstiness: Annotated[
        float, typer.Option(callback=positive, help="Of arrivals: 1 is Poisson, less is burstier.")
    ] = 1.0,
    goodput: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC:MS", help="A limit on ttft, tpot or e2el. Repeatable."),
    ] = None,
    hourly_price: Annotated[
        float | None, typer.Option(callback=positive, help="Of the server, in any currency.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=2, help="Default: FILE's own, else 0.")
    ] = None,
    ignore_eos: Annotated[
        bool | None, typer.Option(help="Ask for every new token. Default: on, unless with a FILE.")
    ] = None,
    num_warmups: Annotated[int, typer.Option(min=0, help="Untimed requests.")] = 1,
    timeout: Annotated[float, typer.Option(callback=positive, help="Seconds a request.")] = 600,
    seed: Annotated[int | None, typer.Option(help="Repeats prompts, which caches favour.")] = None,
    api_key_env: tool.ApiKeyEnv = None,
    label: Annotated[str | None, typer.Option(help="The server's device, for the report.")] = None,
    charts: Charts = None,
    json: tool.Json = None,
) -> None:
    """Put a server under load. Exits with 0 only if every request succeeds."""
    from inf2serve.tools.bench.dataset import read_dataset
    from inf2serve.tools.bench.load import Endpoint, Pace, only_model
    from inf2serve.tools.bench.serve import bench_serve, parse_goodput
    from inf2serve.tools.bench.traffic import RANDOM_OUTPUT_LEN, Traffic
    from inf2serve.tools.urls import base_url, model_in_url

    url, api_key = base_url(url), tool.read_api_key(api_key_env)
    if burstiness != 1 and not request_rate:
        raise SetupError("--burstiness shapes arrivals, so it needs --request-rate")
    if sweep and (max_concurrency or request_rate):
        raise SetupError("--sweep chooses the stages; drop --max-concurrency and --request-rate")
    if dataset and input_len:
        raise SetupError("--input-len is for random prompts, and --dataset brings its own")
    if max_turns and not dataset:
        raise SetupError("--max-turns shortens chats, so it needs --dataset")
    if dataset and json and json.exists() and json.samefile(dataset):
        raise SetupError(f"--json would replace {dataset}; name another file for the report")
    if charts:
        with tool.tools_extra():
            from inf2serve.tools.bench.load_chart import LoadSweep, draw_load
        charts.mkdir(parents=True, exist_ok=True)

    conversations = read_dataset(dataset, num_prompts or NUM_PROMPTS, max_turns) if dataset else []
    traffic = Traffic(
        num_prompts or len(conversations) or NUM_PROMPTS,
        None if dataset else input_len or INPUT_LEN,
        output_len if dataset else output_len or RANDOM_OUTPUT_LEN,
        ignore_eos=ignore_eos if dataset else ignore_eos is not False,
        temperature=temperature if dataset else temperature or 0.0,
        num_warmups=num_warmups,
        seed=seed,
        goodput=parse_goodput(goodput or []),
        hourly_price=hourly_price,
        dataset=dataset.name if dataset else None,
        max_turns=max_turns,
        cache_salt=cache_salt if dataset else None,
    )
    model = model or model_in_url(url) or asyncio.run(only_model(url, api_key, timeout))
    endpoint = Endpoint(url, model, chat, api_key, timeout)
    rates: Sequence[float | None] = request_rate or [None]
    limits: Sequence[int | None] = max_concurrency or [None if request_rate else 8]
    paces = [Pace(limit, rate, burstiness) for rate in rates for limit in limits]
    report = bench_serve(endpoint, traffic, conversations, None if sweep else paces, label, json)
    if charts and any(result["completed"] for result in report.results):
        stages = LoadSweep.model_validate(report, from_attributes=True)
        print("\nWrote", draw_load({model: stages}, charts))
    if any(result["failed"] for result in report.results):
        raise typer.Exit(1)
