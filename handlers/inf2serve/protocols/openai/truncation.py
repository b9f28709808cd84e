"""The Responses API's `truncation: "auto"`: a chat that does not fit loses its oldest turns."""

from bisect import bisect_left

from inf2serve.errors import RequestError
from inf2serve.protocols.model import Model
from inf2serve.protocols.openai.chat_body import ChatBody, chat_prompt


def drop_oldest_turns(body: ChatBody, model: Model) -> ChatBody:
    """Instructions and the last turn always stay, so the result may still be too long.

    A turn begins with a user's message, so no tool's result is parted from its call.
    """
    abilities, messages = model.abilities, body.messages
    starts = [index for index, each in enumerate(messages) if each.role == "user"]
    if not starts or _fits(body, model, abilities.max_prompt_length):
        return body

    def starting_at(start: int) -> ChatBody:
        instructions = [each for each in messages[:start] if each.speaker == "system"]
        return body.model_copy(update={"messages": instructions + messages[start:]})

    reply_room = min(abilities.max_length // 4, body.token_limit or abilities.max_length)
    limit = abilities.max_length - reply_room
    first = bisect_left(starts[:-1], True, key=lambda x: _fits(starting_at(x), model, limit))
    return starting_at(starts[first])


def _fits(body: ChatBody, model: Model, limit: int) -> bool:
    try:
        return len(chat_prompt(body, model).tokens) <= limit
    except RequestError as error:
        if error.code != "context_length_exceeded":
            raise
        return False
