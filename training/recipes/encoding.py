"""Tokenizes prompts with completions, and chats, and marks the tokens that count in the loss."""

import json
import os
import re
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regrow.training.recipes.hub import Tokenizer, as_bad_input
from regrow.training.recipes.lines import Chat, LineLocation, PromptCompletion

# A token that does not count in the loss is stored as its complement, which is negative.
MaskedIds = NDArray[np.int32]
Span = tuple[int, int]

# Some templates print today's date, and a node that joins tomorrow must get the same tokens.
_TODAY = date(2025, 1, 1)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*["']([^"']*)["']\s*\)""")


class Encoder:
    """Turns text, prompts and chats into token ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.opening: list[int] = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []
        self.closing: list[int] = [] if eos is None else [eos]

    def plain(self, text: str) -> list[int]:
        """Tokenize text with no special tokens."""
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def example(self, where: LineLocation, record: PromptCompletion | Chat) -> MaskedIds:
        """Tokenize a prompt or chat, with only the answers counting in the loss."""
        if not self._tokenizer.is_fast:
            where.refuse("this tokenizer cannot tell where a prompt ends. Use `text` lines.")
        if isinstance(record, Chat):
            return np.array(self._chat(where, record), np.int32)
        text = record.prompt + record.completion
        ids = self._masked(text, [(len(record.prompt), len(text))])
        return np.array([*(~one for one in self.opening), *ids, *self.closing], np.int32)

    def _masked(self, text: str, spans: list[Span]) -> list[int]:
        """Tokenize the text whole, as a token may span the end of the prompt."""
        found = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return [
            token if any(end > start and begin < stop for start, stop in spans) else ~token
            for token, (begin, end) in zip(found["input_ids"], found["offset_mapping"], strict=True)
        ]

    def _chat(self, where: LineLocation, chat: Chat) -> list[int]:
        if not self._tokenizer.chat_template:
            where.refuse(
                "is a chat, and the tokenizer has no chat template. Name a Jinja file with "
                "`chat_template`, or use `prompt` and `completion`."
            )
        with as_bad_input(f"{where}: the chat template refuses it", "Correct the line."):
            whole = self._render(chat, len(chat.messages))
            spans = [self._answer(chat, at, whole) for at in chat.targets]
        return self._masked(whole, spans)

    def _answer(self, chat: Chat, at: int, whole: str) -> Span:
        """Find a message in the whole chat, with the token that ends its turn."""
        before, through = self._render(chat, at, prompting=True), self._render(chat, at + 1)
        start = len(os.path.commonprefix([before, whole]))  # noqa: RUF071 - they are no paths
        if whole.startswith(before) and whole.startswith(through):
            return start, len(through)
        # The template writes a turn in another way when it is the last, as GPT-OSS's does.
        content = chat.messages[at]["content"].strip()
        if (found := whole.find(content, start)) < 0 or not content:
            return (start, len(through)) if whole.startswith(through) else (start, start)
        return start if whole.startswith(before) else found, found + len(content) + 1

    def _render(self, chat: Chat, count: int, *, prompting: bool = False) -> Any:
        template = self._tokenizer.get_chat_template(tools=chat.tools)
        return self._tokenizer.apply_chat_template(
            chat.messages[:count],
            tools=chat.tools,
            tokenize=False,
            add_generation_prompt=prompting,
            chat_template=_ASKS_THE_DATE.sub(lambda m: json.dumps(_TODAY.strftime(m[1])), template),
        )
