"""Ready-made models. One definition serves every layout, the dense one included."""

from ref3d.models.gpt import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig"]
