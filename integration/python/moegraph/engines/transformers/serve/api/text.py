"""What becomes of an answer's text on its way out. Each filter holds back only what it must."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers.cli.serving.utils import ToolCall, response_events_to_chunks


class Decoder:
    """Turns tokens into text, and with a response `parser` also into reasoning and calls.

    What it cannot make sense of, such as a malformed call or a stray byte, comes out as text.
    """

    def __init__(self, tokenizer: Any, parser: Any = None, before: Sequence[int] = ()) -> None:
        """The tokens `before` decide whether the text starts with a space."""
        self.has_parser = parser is not None
        self._tokenizer, self._parser = tokenizer, parser
        self._stream = DecodeStream(list(before), skip_special_tokens=True)
        self._unsaid: list[int] = []

    def feed(self, token: int, is_end: bool) -> list[str | ToolCall]:
        if is_end and not self._parser:
            return []
        self._unsaid += [] if is_end else [token]
        try:
            if not self._parser:
                return self._said([self._stream.step(self._tokenizer._tokenizer, token) or ""])
            pieces = response_events_to_chunks(self._parser.feed([token]))
        except Exception:  # Neither library has an error of its own for it.
            return self._start_over()
        if is_end:  # It may close a call. A template that does not know it takes it for text.
            spelt = self._tokenizer.decode([token])
            pieces = [type(p)(p.removesuffix(spelt)) if isinstance(p, str) else p for p in pieces]
        return self._said(pieces)

    def flush(self) -> list[str | ToolCall]:
        try:
            return response_events_to_chunks(self._parser.finalize()[1]) if self._parser else []
        except Exception:
            return self._start_over()

    def _said(self, pieces: list[str | ToolCall]) -> list[str | ToolCall]:
        if any(pieces):
            self._unsaid = []
        return pieces

    def _start_over(self) -> list[str | ToolCall]:
        self._parser, self._stream = None, DecodeStream([], skip_special_tokens=True)
        unsaid, self._unsaid = self._unsaid, []
        return [self._tokenizer.decode(unsaid, skip_special_tokens=True)]


class StopFilter:
    """Ends the text before the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.has_stopped = False
        self._stops, self._held = stops, ""

    def feed(self, text: str) -> str:
        if self.has_stopped:
            return ""
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) for s in self._stops if s.startswith(text[at:]))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class CallFilter:
    """Takes a text that is nothing but JSON of `{"name", "arguments"}` objects for tool calls.

    Our grammar has calls written so, and so do models without a response template, like Granite.
    Those may put a mark before them.
    """

    _MARK = "<tool_call>"

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held: str | None = "" if names else None  # None once it is known to be prose

    def feed(self, text: str) -> str:
        if self._held is None:
            return text
        self._held += text
        if self._MARK.startswith(self._held.lstrip()) or self._json()[:1] in ("", "[", "{"):
            return ""
        text, self._held = self._held, None
        return text

    def flush(self) -> list[ToolCall] | list[str]:
        if not self._held:
            return []
        try:
            parsed = json.loads(self._json())
        except (ValueError, RecursionError):
            return [self._held]
        calls = parsed if isinstance(parsed, list) else [parsed]
        if not calls or not all(map(self._is_call, calls)):
            return [self._held]
        return [ToolCall(c["name"], json.dumps(c["arguments"], ensure_ascii=False)) for c in calls]

    def _json(self) -> str:
        return (self._held or "").lstrip().removeprefix(self._MARK).lstrip()

    def _is_call(self, value: Any) -> bool:
        is_shaped = isinstance(value, dict) and value.keys() == {"name", "arguments"}
        return is_shaped and isinstance(value["name"], str) and value["name"] in self._names
