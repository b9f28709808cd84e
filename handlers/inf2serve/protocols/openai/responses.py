"""The replies of OpenAI's Responses API. Nothing is stored."""

import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from inf2serve.engine.choice import OutputToken
from inf2serve.errors import RequestError
from inf2serve.protocols.blocks import Block, BlockReply, Events
from inf2serve.protocols.fields import renaming
from inf2serve.protocols.model import Model
from inf2serve.protocols.openai.chat import scored_tokens
from inf2serve.protocols.openai.chat_body import chat_prompt
from inf2serve.protocols.openai.responses_body import FIELD_NAMES, ResponsesBody
from inf2serve.protocols.refusals import openai_error
from inf2serve.protocols.reply import ReadyReply, Reply
from inf2serve.protocols.writing import LazyArray

ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
TEXT_EVENTS = {
    "thinking": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


def count_input_tokens(values: dict[str, Any], model: Model) -> Reply:
    body = ResponsesBody.parse(values)
    with renaming(FIELD_NAMES):
        prompt = chat_prompt(body.chat(model), model, must_fit=False)
    return ReadyReply({"object": "response.input_tokens", "input_tokens": len(prompt.tokens)})


class ResponsesReply(BlockReply):
    def __init__(self, values: dict[str, Any], model: Model) -> None:
        body = ResponsesBody.parse(values)
        with renaming(FIELD_NAMES):
            super().__init__(body.chat(model), model, names=FIELD_NAMES)
        self._tokenizer, self._id, self._numbers = model.tokenizer, uuid.uuid4().hex, count()
        sampling = self.choice.request.sampling
        self._envelope = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": None,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "store": False,
            "temperature": sampling.temperature,
            "text": {"format": (values.get("text") or {}).get("format") or {"type": "text"}},
            "tool_choice": values.get("tool_choice") or "auto",
            "tools": [tool.describe() for tool in body.tools],
            "top_p": sampling.top_p,
            "truncation": body.truncation,
        }

    def whole(self) -> Any:
        usage = self.usage
        thoughts = sum(len(block.tokens) for block in self.blocks if block.kind == "thinking")
        is_cut_off = self.choice.finish == "length"
        return self._envelope | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": LazyArray(self._item(block, is_done=True) for block in self.blocks),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": thoughts},
                "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            },
        }

    def on_start(self) -> Events:
        response: dict[str, Any] = self._envelope | {
            "status": "in_progress",
            "output": [],
            "usage": None,
        }
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def on_open(self, block: Block) -> Events:
        item = self._item(block, is_done=False)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event("response.content_part.added", block, part=self._part(block))

    def on_text(self, block: Block, text: str, tokens: list[OutputToken]) -> Events:
        name = f"{TEXT_EVENTS[block.kind]}.delta"
        yield self._event(name, block, delta=text, **self._logprobs(block, tokens))

    def on_close(self, block: Block) -> Events:
        name = f"{TEXT_EVENTS[block.kind]}.done"
        if block.kind == "call":
            yield self._event(name, block, name=block.name, arguments=block.text)
        else:
            yield self._event(name, block, text=block.text, **self._logprobs(block, block.tokens))
            yield self._event("response.content_part.done", block, part=self._part(block))
        item = self._item(block, is_done=True)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def on_end(self) -> Events:
        if self.streams:
            response = self.whole()
            yield {"type": f"response.{response['status']}", "response": response}

    def write_named(self, event: dict[str, Any]) -> Iterator[bytes]:
        return super().write_named(event | {"sequence_number": next(self._numbers)})

    def stream_failure(self, error: RequestError) -> Iterable[bytes]:
        """OpenAI's clients raise at the key `error`. Others wait for the last event."""
        details = openai_error(error)["error"]
        yield from self.write_named(details | {"type": "error", "error": details})
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        failed = {"status": "failed", "output": [], "error": cause | {"message": str(error)}}
        response = self._envelope | failed
        yield from self.write_named({"type": "response.failed", "response": response})

    def _event(self, kind: str, block: Block, /, **fields: Any) -> dict[str, Any]:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return (
            {"type": kind} | place | ({} if block.kind == "call" else {"content_index": 0}) | fields
        )

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block, is_done: bool) -> dict[str, Any]:
        ending = "incomplete" if block.is_cut_off else "completed"
        item = {"id": self._item_id(block), "status": ending if is_done else "in_progress"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        content = [self._part(block)] if is_done else []
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: Block) -> dict[str, Any]:
        if block.kind == "thinking":
            return {"type": "reasoning_text", "text": block.text}
        part = {"type": "output_text", "text": block.text, "annotations": []}
        return part | self._logprobs(block, block.tokens)

    def _logprobs(self, block: Block, tokens: list[OutputToken]) -> dict[str, Any]:
        if block.kind != "text":
            return {}
        is_scored = self.choice.request.logprobs is not None
        return {"logprobs": scored_tokens(tokens, self._tokenizer) if is_scored else []}
