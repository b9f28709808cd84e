"""OpenAI's chat completions."""

from collections.abc import Mapping, Sequence
from typing import Any

from inf2serve.engine.choice import Choice, OutputToken, join
from inf2serve.engine.matcher.answers import AnswerSchema
from inf2serve.engine.tokenizer import Tokenizer
from inf2serve.errors import RequestError
from inf2serve.protocols.fields import Extras
from inf2serve.protocols.model import Model
from inf2serve.protocols.openai.call_formats import call_format
from inf2serve.protocols.openai.chat_body import ChatBody, chat_prompt
from inf2serve.protocols.openai.chat_grammar import ReplyLayout, thinking_after
from inf2serve.protocols.openai.chat_reader import ChatReader
from inf2serve.protocols.openai.common import OpenAIReply
from inf2serve.protocols.openai.thinking import budget_bias
from inf2serve.protocols.reply import Delta
from inf2serve.protocols.writing import LazyArray


def start_chat(
    body: ChatBody, model: Model, names: Mapping[str, str], thinking_budget: int | None = None
) -> tuple[list[Choice], ReplyLayout]:
    """The one path of every chat. `names` are those of a format that was translated into `body`."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("needs logprobs to be true", "top_logprobs")
    tokenizer, toolbox, constraint = model.tokenizer, body.toolbox, body.constraint
    if constraint and toolbox.functions and not isinstance(constraint.rule, AnswerSchema):
        raise RequestError("cannot be used with tools; only a JSON schema can", constraint.field)
    prompt = chat_prompt(body, model)
    prefill = body.messages[-1].text if body.continue_final_message else ""
    thinking = thinking_after(prompt.text, prefill, tokenizer)
    rule = constraint.rule if constraint else None
    layout = ReplyLayout(toolbox, call_format(tokenizer), thinking, rule)
    grammar_field = constraint.field if constraint and not toolbox.functions else "tools"
    extras = Extras(
        n=body.n,
        continues=body.continue_final_message,
        logprobs=body.top_logprobs if body.logprobs else None,
        grammar=layout.grammar(),
        grammar_field=names.get(grammar_field, grammar_field),
        fallback_temperature=1.0,
        history_bias=budget_bias(thinking_budget, thinking, len(prompt.tokens), body, model),
        history_bias_field="thinking.budget_tokens",
    )
    choices = model.choices([prompt.tokens], body, extras)
    if thinking:
        for choice in choices:
            choice.show_markers([thinking.opener, thinking.closer])
    return choices, layout


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    stream_object = "chat.completion.chunk"

    def __init__(self, values: dict[str, Any], model: Model) -> None:
        body = ChatBody.parse(values)
        choices, layout = start_chat(body, model, names={})
        super().__init__(choices, body, model)
        self._has_logprobs = body.logprobs
        self._readers = [ChatReader(layout) for _ in self.choices]

    def entry(self, delta: Delta) -> dict[str, Any]:
        reader, finish = self._readers[delta.number], delta.choice.finish
        parts = reader.read(join(delta.tokens), is_last=bool(finish))
        message: dict[str, Any] = {"role": "assistant"} if delta.is_first else {}
        message["content"] = parts.content or (None if reader.num_calls else "")
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if calls := parts.calls:
            if not self.streams:
                calls = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
            message["tool_calls"] = calls
        has_whole_calls = reader.num_calls and not reader.is_in_call
        ends_call = has_whole_calls and finish == "stop" and not delta.choice.met_stop_string
        logprobs = {"content": scored_tokens(delta.tokens, self.tokenizer), "refusal": None}
        return {
            "index": delta.number,
            "delta" if self.streams else "message": message,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": "tool_calls" if ends_call else finish,
        } | self.stop_reason(delta.choice)


def scored_tokens(tokens: Sequence[OutputToken], tokenizer: Tokenizer) -> LazyArray:
    def scored(token: int, logprob: float) -> dict[str, Any]:
        data = tokenizer.token_bytes[token]
        return {"token": tokenizer.spell(token), "logprob": logprob, "bytes": list(data)}

    return LazyArray(
        scored(each.token, each.score.logprob)
        | {"top_logprobs": [scored(*other) for other in each.score.top]}
        for each in tokens
        if each.score
    )
