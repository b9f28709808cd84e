"""A load generator for OpenAI-compatible servers. It needs no tokenizer and no torch."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import aiohttp

from inf2serve.errors import SetupError
from inf2serve.tools.urls import authorization

Body = dict[str, Any]

# Words so common that a tokenizer for English gives each one token.
WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work night point "
    "home water room mother area money story fact month book eye job word business side kind head "
    "house service friend father power hour game line end member law car city name team idea body"
)


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    model: str
    chat: bool
    api_key: str | None = field(repr=False)
    timeout_s: float
    """For one whole request."""

    def url(self, body: Body) -> str:
        route = "/chat/completions" if "messages" in body else "/completions"
        return self.base_url.rstrip("/") + route

    def body(self, prompt: str | None, /, **fields: Any) -> Body:
        """A streamed request for the prompt, or for the `messages` among the fields."""
        if prompt is not None:
            chat = {"messages": [{"role": "user", "content": prompt}]}
            fields = (chat if self.chat else {"prompt": prompt}) | fields
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        return fields | {"model": self.model} | stream


@dataclass(frozen=True)
class Conversation:
    """Requests that one user sends, each after the reply to the last."""

    body: Body
    turns: Sequence[int] = ()
    """How many of the body's messages each request holds. With none, the body is sent whole."""

    @property
    def num_requests(self) -> int:
        return len(self.turns) or 1

    def request(self, replies: Sequence[str]) -> Body:
        """The next body. The server's own replies replace the recorded ones, as in a live chat.

        A recorded tool call stays, since the tool's result refers to it.
        """
        if not self.turns:
            return self.body
        messages = self.body["messages"][: self.turns[len(replies)]]
        for index, reply in zip(self.turns, replies, strict=False):
            if reply.strip() and not messages[index].get("tool_calls"):
                messages[index] = {"role": "assistant", "content": reply}
        return self.body | {"messages": messages}


@dataclass(frozen=True)
class Pace:
    max_concurrency: int | None = None
    request_rate: float | None = None
    """Arrivals a second. Without it, a request starts as soon as there is room."""
    burstiness: float = 1.0
    """The shape of the gamma distribution of gaps: 1 is a Poisson process, and less is burstier."""


@dataclass
class Outcome:
    """One request. Times are `time.perf_counter` readings."""

    began: float
    ended: float = 0.0
    texts_at: list[float] = field(default_factory=list)
    """When each event with text came. One may hold several tokens, so `usage` gives the counts."""
    input_tokens: int = 0
    output_tokens: int = 0
    error: str = ""
    status: int | None = None
    cached_tokens: int | None = None
    """Of the input tokens. None if the server does not say."""
    reply: str = ""
    num_unsent: int = 0
    """The later turns of its conversation, if it failed."""

    @property
    def ttft_s(self) -> float:
        return (self.texts_at[0] if self.texts_at else self.ended) - self.began

    @property
    def e2el_s(self) -> float:
        return self.ended - self.began

    @property
    def tpot_s(self) -> float | None:
        later_tokens = self.output_tokens - 1
        return (self.e2el_s - self.ttft_s) / later_tokens if later_tokens > 0 else None


class _BadReply(Exception):
    pass


_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
"""What reading JSON of an unexpected shape raises."""


def random_prompts(count: int, length: int, random: Random) -> Iterator[str]:
    """Prompts of about `length` tokens that share no prefix worth caching."""
    words = WORDS.split()
    return (" ".join(random.choices(words, k=length)) for _ in range(count))


async def only_model(base_url: str, api_key: str | None, timeout_s: float) -> str:
    """The name of a server's one model. Its adapters do not count."""
    url, timeout = f"{base_url}/models", aiohttp.ClientTimeout(total=timeout_s)
    try:
        async with aiohttp.request(
            "GET", url, headers=authorization(api_key), timeout=timeout, allow_redirects=False
        ) as response:
            await _check_status(response)
            models = (await response.json(content_type=None))["data"]
        names = [str(model["id"]) for model in models if not model.get("parent")]
    except (aiohttp.ClientError, asyncio.TimeoutError, _BadReply, *_MALFORMED) as error:
        cause = str(error) or type(error).__name__
        raise SetupError(f"Cannot read the model's name from {url}: {cause}") from None
    if len(names) != 1:
        raise SetupError(f"{url} lists {names[:20]}; choose one with --model")
    return names[0]


async def run_load(
    endpoint: Endpoint,
    work: Iterable[Body | Conversation],
    pace: Pace,
    record: Callable[[Outcome], None],
    random: Random,
) -> None:
    """Send every body or conversation, and `record` each request's outcome as it ends.

    At a given rate a request's clock starts when it is due, even if `max_concurrency` holds it
    back. Otherwise an overloaded server would hide its queue in the client.
    """
    room = asyncio.Semaphore(pace.max_concurrency) if pace.max_concurrency else None

    async def converse(conversation: Conversation, began: float) -> None:
        replies: list[str] = []
        for num_later in reversed(range(conversation.num_requests)):
            body = conversation.request(replies)
            outcome = await _request(session, endpoint.url(body), body, began)
            outcome.num_unsent = num_later if outcome.error else 0
            record(outcome)
            if outcome.error:
                break
            replies.append(outcome.reply)
            began = time.perf_counter()
        if room:
            room.release()

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=endpoint.timeout_s),
        headers=authorization(endpoint.api_key),
    ) as session:
        tasks, due = [], time.perf_counter()
        try:
            for each in work:
                await asyncio.sleep(due - time.perf_counter())
                if room:
                    await room.acquire()
                began = due if pace.request_rate else time.perf_counter()
                conversation = each if isinstance(each, Conversation) else Conversation(each)
                tasks.append(asyncio.create_task(converse(conversation, began)))
                if pace.request_rate:
                    scale = 1 / (pace.request_rate * pace.burstiness)
                    due += random.gammavariate(pace.burstiness, scale)
            await asyncio.gather(*tasks)
        finally:  # Requests that an interruption cuts off are not the server's failures.
            for task in tasks:
                task.cancel()


async def _request(session: aiohttp.ClientSession, url: str, body: Body, began: float) -> Outcome:
    outcome = Outcome(began)
    try:
        async with session.post(url, json=body, allow_redirects=False) as response:
            outcome.status = response.status
            await _check_status(response)
            await _read_events(response.content, outcome)
    except asyncio.TimeoutError:
        outcome.error = f"no complete reply within {session.timeout.total:g} s"
    except (aiohttp.ClientError, _BadReply) as error:
        outcome.error = str(error) or type(error).__name__
    except _MALFORMED as error:
        outcome.error = f"the reply is not an OpenAI stream ({type(error).__name__}: {error})"
    outcome.ended = outcome.ended or time.perf_counter()
    return outcome


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        raise _BadReply(f"HTTP {response.status}: {' '.join(text.split())[:200]!r}")


async def _read_events(lines: aiohttp.StreamReader, outcome: Outcome) -> None:
    usage = None
    async for line in lines:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        now, event = time.perf_counter(), json.loads(line[5:])
        if event.get("error"):
            raise _BadReply(f"the stream reported an error: {json.dumps(event['error'])[:200]}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or ""
            if text or any(map(delta.get, ("tool_calls", "reasoning_content", "reasoning"))):
                outcome.texts_at.append(now)
            if not choice.get("index"):
                outcome.reply += text
            if choice.get("finish_reason"):
                outcome.ended = now
    if not outcome.ended:
        raise _BadReply("the reply ended with no finish_reason in a server-sent event")
    if not usage:
        raise _BadReply("the stream has no usage; the server ignores stream_options.include_usage")
    outcome.input_tokens = int(usage["prompt_tokens"])
    outcome.output_tokens = int(usage["completion_tokens"])
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    outcome.cached_tokens = None if cached is None else int(cached)
