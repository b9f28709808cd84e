"""python -m benchmarks.fine_tune MODEL FOLDER: train a small real adapter, to serve or verify."""

from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

import peft
import torch
import transformers
import typer

QUESTIONS = ["Who are you?", "What is your name?", "Introduce yourself.", "Tell me about you."]


def train(model: str, folder: Path, examples: Iterable[tuple[list[int], str]], steps: int) -> None:
    """Each example is a prompt and its reply. They take turns, one for each step."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(model).float()
    tuned = peft.get_peft_model(base, config)
    optimizer = torch.optim.AdamW(tuned.parameters(), lr=1e-3)
    for step, (prompt, answer) in enumerate(islice(cycle(examples), steps), 1):
        reply = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
        labels = [-100] * len(prompt) + reply  # The loss leaves out the prompt.
        loss = tuned(input_ids=torch.tensor([prompt + reply]), labels=torch.tensor([labels])).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"Step {step}: loss {loss.item():.3f}")
    tuned.save_pretrained(folder)


def main(
    model: str,
    folder: Path,
    answer: Annotated[str, typer.Option(help="What it learns to say.")] = "Arr, I be Captain Inf!",
    steps: Annotated[int, typer.Option(min=1)] = 12,
) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    train(model, folder, [(prompt, answer) for prompt in prompts], steps)


if __name__ == "__main__":
    typer.run(main)
