"""Ready-made models. One definition serves every layout, the dense one included."""

from ref3d.models.config import GPTConfig
from ref3d.models.gpt import GPT

__all__ = ["GPT", "GPTConfig"]
