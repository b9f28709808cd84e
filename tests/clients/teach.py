"""python -m tests.clients.teach FOLDER: an adapter with which SmolLM2-135M calls a tool by itself.

Untaught, it calls only when `tool_choice` makes it, and the clients' defaults would go untested.
"""

import json
import sys
from pathlib import Path

from benchmarks.fine_tune import train
from inf2serve.checkpoint import Checkpoint
from inf2serve.engine.tokenizer import Tokenizer
from inf2serve.protocols.openai.call_formats import PLAIN
from inf2serve.protocols.openai.chat_body import ChatBody
from inf2serve.protocols.openai.conversation import render
from tests.clients.real.weather import ASK, FUNCTION, QUESTION, REPORT, chat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 30


def lessons():
    """A chat, its functions, and the reply to it. Each client words its function a little apart."""
    call = {"name": FUNCTION["name"], "arguments": json.dumps({"city": "Paris"})}
    called = [
        {"role": "assistant", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": REPORT},
    ]
    for function in FUNCTION, {"name": FUNCTION["name"]}:
        yield chat(ASK), [function], PLAIN.write(**call)
        yield chat(ASK) + called, [function], REPORT
    yield chat(QUESTION), [], "The capital of France is Paris."


def main(folder):
    template, examples = Tokenizer(Checkpoint.open(MODEL)).chat, []
    for messages, functions, reply in lessons():
        tools = [{"function": function} for function in functions]
        body = ChatBody.parse({"messages": messages, "tools": tools})
        shape = render(body.messages, body.tools, template, PLAIN, {"add_generation_prompt": True})
        examples.append((template.encode(*shape), reply))
    train(MODEL, Path(folder), examples, STEPS)


if __name__ == "__main__":
    main(sys.argv[1])
