"""What `bench serve` sends in each stage."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from inf2serve.tools.bench.load import Conversation, Endpoint, random_prompts

RANDOM_OUTPUT_LEN, DATASET_OUTPUT_LEN = 64, 256
LENGTH_KEYS = ("max_tokens", "max_completion_tokens", "max_new_tokens")


@dataclass(frozen=True)
class Traffic:
    """What each stage sends, and how it is judged. An option that is set overrules the data set."""

    num_prompts: int
    input_len: int | None
    output_len: int | None
    ignore_eos: bool | None = True
    temperature: float | None = None
    num_warmups: int = 1
    seed: int | None = None
    goodput: Mapping[str, float] = field(default_factory=dict)
    """The most milliseconds of ttft, tpot or e2el that a good request takes."""
    hourly_price: float | None = None
    dataset: str | None = None
    max_turns: int | None = None
    cache_salt: bool | None = None
    """Whether each pass over the data set has a prefix cache of its own."""

    def conversations(
        self, endpoint: Endpoint, dataset: Sequence[Conversation], count: int, random: Random
    ) -> list[Conversation]:
        """Random prompts, or `dataset` from its start and as many times over as it takes."""
        if self.input_len:
            prompts = random_prompts(count, self.input_len, random)
            dataset = [Conversation({"prompt": prompt}) for prompt in prompts]
        stage = uuid.uuid4().hex
        return [
            self._prepare(
                dataset[index % len(dataset)], endpoint, f"{stage}{index // len(dataset)}"
            )
            for index in range(count)
        ]

    def _prepare(self, conversation: Conversation, endpoint: Endpoint, salt: str) -> Conversation:
        body = {key: value for key, value in conversation.body.items() if value is not None}
        if self.output_len or not body.keys() & LENGTH_KEYS:
            key = next((key for key in LENGTH_KEYS if key in body), "max_tokens")
            body[key] = self.output_len or DATASET_OUTPUT_LEN
        if self.temperature is not None or "temperature" not in body:
            body["temperature"] = self.temperature or 0.0
        if self.ignore_eos:
            body["ignore_eos"] = True
        elif self.ignore_eos is not None:
            body.pop("ignore_eos", None)
        if self.cache_salt:
            body["cache_salt"] = f"{salt}{body.get('cache_salt', '')}"
        return replace(conversation, body=endpoint.body(body.pop("prompt", None), **body))
