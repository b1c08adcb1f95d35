"""Text to token ids and back: by bytes, or by a Hugging Face tokenizer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ref3d.errors import UnavailableError, UsageError

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def need(package: str) -> Any:
    try:
        return __import__(package)
    except ImportError:
        raise UnavailableError(
            f'{package} is not installed; install ref3d with its extra "hf"'
        ) from None


@dataclass(frozen=True)
class Tokenizer:
    """`files` holds the text of a model's tokenizer files. With None, a token is a byte."""

    files: Mapping[str, str] | None = field(default=None, repr=False)
    end_tokens: tuple[int, ...] = ()
    origin: str = ""  # for messages
    # For a model that was trained on bare ids: how many there are. Its text is then "15 7 201".
    numbers: int | None = None

    def encode(self, text: str, *, as_prompt: bool = False) -> list[int]:
        """A prompt also gets any special tokens that the model expects at its start."""
        if self.files is None:
            return list(text.encode(errors="surrogateescape"))
        clean = text.encode(errors="replace").decode()
        return self._loaded().encode(clean, add_special_tokens=as_prompt).ids

    def decode(self, tokens: Sequence[int]) -> str:
        if self.files is None:
            return bytes(tokens).decode(errors="replace")
        return self._loaded().decode([token for token in tokens if token not in self.end_tokens])

    def _loaded(self) -> Any:
        if "tokenizer.json" not in (self.files or {}):
            raise UsageError(f"{self.origin} has no tokenizer.json; save its tokenizer there too")
        return _load((self.files or {})["tokenizer.json"], self.origin)

    def as_files(self) -> Mapping[str, str]:
        """For transformers. Bytes are byte-level BPE with no merges."""
        if self.files is not None:
            return self.files
        # Such a vocabulary spells each unprintable byte as a character from 256 on.
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        vocab = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
        by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        steps = dict.fromkeys(["pre_tokenizer", "decoder"], by_bytes | {"use_regex": False})
        model = {"type": "BPE", "vocab": vocab, "merges": []}
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
        }
        return {
            "tokenizer.json": json.dumps(
                {"version": "1.0", "added_tokens": [], **steps, "model": model}
            ),
            "tokenizer_config.json": json.dumps(settings),
        }


@lru_cache(maxsize=4)
def _load(text: str, origin: str) -> Any:
    library = need("tokenizers")
    try:
        # A saved tokenizer may cut or pad what it encodes, and so would drop most of a text.
        settings = json.loads(text) | {"truncation": None, "padding": None}
        return library.Tokenizer.from_str(json.dumps(settings))
    except Exception as error:
        raise UsageError(
            f"the tokenizer.json of {origin} is damaged ({error}); get it again"
        ) from None
