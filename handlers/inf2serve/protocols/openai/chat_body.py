"""A chat request, and its prompt. The other chat formats are translated into this one."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from inf2serve.config import Natural
from inf2serve.engine.chat_template import ChatTemplate, Variables
from inf2serve.errors import RequestError
from inf2serve.protocols.fields import MESSAGE_LIST, Alternatives
from inf2serve.protocols.model import Model, check_text_size
from inf2serve.protocols.openai.call_formats import call_format
from inf2serve.protocols.openai.common import VLLM_UNSUPPORTED, OpenAIBody, ServerOptions
from inf2serve.protocols.openai.conversation import render
from inf2serve.protocols.openai.messages import ChatMessage
from inf2serve.protocols.openai.tools import Toolbox, ToolChoice, Tools

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
VERBOSITY_WORDS = {"low": "Keep your answers brief.", "high": "Answer in detail."}


class ChatOptions(ServerOptions):
    """What every chat format takes, under the same names."""

    chat_template_kwargs: dict[str, Any] = {}

    def as_chat(self, translated: dict[str, Any]) -> "ChatBody":
        """These options, with a format's own fields in a chat's words."""
        given = self.model_fields_set & ChatOptions.model_fields.keys()
        return ChatBody.parse({name: getattr(self, name) for name in given} | translated)


class ChatBody(OpenAIBody, ChatOptions):
    unsupported: ClassVar = VLLM_UNSUPPORTED | {
        "add_special_tokens": (False,),
        "audio": (),
        "best_of": (1,),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "include_reasoning": (True,),
        "modalities": (["text"],),
        "moderation": (),
        "web_search_options": (),
    }
    advice: ClassVar = {
        "chat_template": "; set handler.chat_template in the model's config",
        "documents": "; send them in chat_template_kwargs",
        "function_call": "; send tool_choice",
        "functions": "; send tools",
    }

    messages: Annotated[list[ChatMessage], MESSAGE_LIST]
    max_completion_tokens: Natural | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    prediction: Any = None
    """A guess at the reply, which only makes OpenAI's servers faster."""

    # vLLM's additions, and then TGI's.
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tool_prompt: str = ""

    @property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, self.tool_choice, self.parallel_tool_calls)


class ChatPrompt(NamedTuple):
    text: str
    tokens: list[int]


def chat_prompt(body: ChatBody, model: Model, must_fit: bool = True) -> ChatPrompt:
    template = model.tokenizer.chat
    if not template:
        raise RequestError(
            "this model has no chat template; send a prompt instead, or set handler.chat_template",
            "messages",
        )
    tools = body.tools if body.toolbox.functions else []
    options, form = _template_options(body, template), call_format(model.tokenizer)
    variables, text = render(_with_instructions(body), tools, template, form, options)
    keep = body.tokens_to_keep(model)
    check_size = model.check_length if must_fit and not keep else check_text_size
    check_size(text, "messages")
    tokens = template.encode(variables, text)[-keep if keep else 0 :]
    return ChatPrompt(text, model.check_prompt(tokens, "messages") if must_fit else tokens)


def _with_instructions(body: ChatBody) -> list[ChatMessage]:
    """The messages, with the options that a model can only be told in words."""
    messages = list(body.messages)
    if body.tool_prompt and body.toolbox.functions:
        messages[-1] = messages[-1].extended(f"\n{body.tool_prompt}")
    if words := VERBOSITY_WORDS.get(body.verbosity):
        if messages[0].speaker == "system":
            messages[0] = messages[0].extended(f"\n\n{words}")
        else:
            messages.insert(0, ChatMessage(role="system", content=words))
    return messages


def _template_options(body: ChatBody, template: ChatTemplate) -> Variables:
    if body.continue_final_message and body.add_generation_prompt:
        raise RequestError("cannot be used with add_generation_prompt", "continue_final_message")
    if reserved := template.reserved & body.chat_template_kwargs.keys():
        raise RequestError(f"{min(reserved)} is the server's to set", "chat_template_kwargs")
    sources = template.source + template.tool_source
    options = _effort_options(body.reasoning_effort, sources) | body.chat_template_kwargs
    return {name: value for name, value in options.items() if name in sources} | {
        "add_generation_prompt": body.add_generation_prompt is not False
        and not body.continue_final_message,
        "continue_final_message": body.continue_final_message,
    }


def _effort_options(effort: Effort | None, sources: str) -> Variables:
    """Only a template can tell a model how hard to think. `medium` is OpenAI's default."""
    if effort == "none":
        return {"enable_thinking": False}
    if effort not in (None, "medium") and "reasoning_effort" not in sources:
        raise RequestError(
            "this model's chat template has no levels of effort",
            "reasoning_effort",
            code="unsupported_parameter",
        )
    return {"reasoning_effort": effort} if effort else {}
