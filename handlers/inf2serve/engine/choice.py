"""One request's events as text: detokenized, cut at its stop strings, and kept for the reply."""

import marshal
from collections.abc import Collection, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import NamedTuple

from inf2serve.engine.detokenizer import Detokenizer
from inf2serve.engine.request import Event, Finish, Request, Score
from inf2serve.engine.stops import StopFinder
from inf2serve.engine.tokenizer import Tokenizer


class OutputToken(NamedTuple):
    """A token and the text that it released, which may be more or less than its own."""

    token: int
    text: str
    score: Score | None
    offset: int
    """Where the token starts, in characters from the start of the prompt."""


class Choice:
    """One generated text, as a member of `choices` in OpenAI's replies is."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        continues: bool,
        skip_special_tokens: bool = True,
        include_stop: bool = False,
        stops_after: int = 0,
    ) -> None:
        """Text that `continues` its prompt keeps the space or the character that joins the two.

        Stop strings are not looked for in the first `stops_after` tokens.
        """
        self.request = request
        self.tokens: list[OutputToken] = []
        self.finish: Finish | None = None
        self.cached_tokens = 0
        """How many of the prompt's tokens were already in the KV cache."""
        self._tokenizer, self._include_stop = tokenizer, include_stop
        self._stops_after = stops_after
        self._detokenizer = Detokenizer(tokenizer, None if skip_special_tokens else frozenset())
        # A stop string may name a special token, or be completed once special tokens are left out.
        self._stops_as_written = StopFinder(stops, include_stop)
        self._stops_as_shown = StopFinder(stops, include_stop)
        self._prompt_scores = marshal.dumps([])
        """Packed, since millions of objects would make each garbage collection stall a stream."""
        follows_prompt = continues or request.score_prompt
        self._offset = len(self._detokenizer.add(*request.prompt)) if follows_prompt else 0
        if request.grammar:
            self.show_markers(tokenizer.markers)  # It counts them as text.

    @property
    def prompt(self) -> list[OutputToken]:
        """The prompt token by token, if it is scored. Each use builds the list again."""
        if not self.request.score_prompt:
            return []
        detokenizer = Detokenizer(self._tokenizer, self._detokenizer.hidden)
        scores = map(Score._make, marshal.loads(self._prompt_scores))
        tokens, offset = [], 0
        for token, score in zip_longest(self.request.prompt, [None, *scores]):
            tokens.append(OutputToken(token, detokenizer.add(token), score, offset))
            offset += len(tokens[-1].text)
        return tokens

    @property
    def text(self) -> str:
        return join(self.tokens)

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, if one did."""
        return self._stops_as_shown.found or self._stops_as_written.found

    @property
    def met_stop_string(self) -> bool:
        return self.stop_string is not None

    @property
    def likelihood(self) -> float:
        """The mean log-probability of its tokens, by which `best_of` ranks."""
        return fmean([each.score.logprob for each in self.tokens if each.score] or [0.0])

    def show_markers(self, markers: Collection[str]) -> None:
        """Keep these markers of thinking or calls in the text, even if they are special tokens."""
        tokens = [token for text, token in self._tokenizer.markers.items() if text in markers]
        self._detokenizer.hidden = self._detokenizer.hidden.difference(tokens)

    def add(self, event: Event) -> None:
        self.cached_tokens = self.cached_tokens or event.cached_tokens
        if event.prompt_scores:
            self._prompt_scores = marshal.dumps(list(map(tuple, event.prompt_scores)))
        if event.token is not None:
            is_text = event.finish != "stop" or self._include_stop
            text = self._detokenizer.add(event.token) if is_text else ""
            if event.finish:
                text += self._detokenizer.flush()
            is_hidden = event.finish != "stop" and event.token in self._detokenizer.hidden
            hidden = self._tokenizer.spell(event.token) if is_hidden else ""
            released = self._cut(text, hidden, is_last=bool(event.finish))
            self.tokens.append(OutputToken(event.token, released, event.score, self._offset))
            self._offset += len(text)
        if event.finish and self.request.grammar:
            self.request.grammar.close()
        self.finish = "stop" if self.met_stop_string else event.finish

    def _cut(self, text: str, hidden: str, is_last: bool) -> str:
        """The text that is now known to come before any stop string."""
        if len(self.tokens) < self._stops_after:
            return text
        written, shown = self._stops_as_written, self._stops_as_shown
        text = written.add(text)
        if hidden:
            text += written.add(hidden, is_shown=False)
        if is_last or written.found:
            return shown.add(text + written.flush()) + shown.flush()
        return shown.add(text)


def join(tokens: Sequence[OutputToken]) -> str:
    return "".join(each.text for each in tokens)
