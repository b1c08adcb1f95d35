"""Models from the Hub, from Hugging Face folders and from checkpoints; and the way back."""

import os
from dataclasses import replace
from pathlib import Path

from ref3d.errors import FileError, UsageError, check_choice
from ref3d.models import hf_folder
from ref3d.models.gpt import DTYPES, GPTConfig
from ref3d.models.saved import SavedModel
from ref3d.models.tokenizer import Tokenizer
from ref3d.training import checkpoint
from ref3d.training.checkpoint import Checkpoint


def load_model(name: str | os.PathLike[str]) -> SavedModel:
    """Open and check a model: a name on the Hub, a Hugging Face folder, or a checkpoint.

    The result has `config`, `tokenizer`, and `build(mesh)`, which gives a rank its `GPT`.
    """
    name, folder = os.fspath(name), Path(name)
    if folder.is_file() or not name:
        raise FileError(f"a model is a folder or a name on the Hub, and {name!r} is neither")
    if not folder.exists():
        folder = hf_folder.download(name)
    elif not (folder / "config.json").exists() and (
        (folder / checkpoint.MANIFEST).exists()
        or checkpoint.steps_in(folder)
        or any(folder.glob("rank*"))
    ):
        return from_checkpoint(Checkpoint(folder))
    return hf_folder.open_folder(folder, name)


def from_checkpoint(saved: Checkpoint) -> SavedModel:
    if "model" not in saved.manifest:
        raise UsageError(f"{saved.folder} holds a Trainer's own layers; open it with trainer.load")
    saved.verify()
    about, config = saved.manifest["tokenizer"], GPTConfig(**saved.manifest["model"])
    files = None if about["files"] is None else {name: saved.text(name) for name in about["files"]}
    tokenizer = Tokenizer(files, tuple(about["end_tokens"]), str(saved.folder))
    # A 16-bit run stores its float32 master weights.
    config = replace(config, dtype="float64" if config.dtype == "float64" else "float32")
    return SavedModel(config, tokenizer, saved.read)


def export(
    model: str | os.PathLike[str] | SavedModel,
    folder: str | os.PathLike[str],
    dtype: str | None = None,
) -> None:
    """Write a folder that transformers loads, with its tokenizer. It must be new, or empty."""
    model = model if isinstance(model, SavedModel) else load_model(model)
    check_choice("dtype", dtype := dtype or model.config.dtype, DTYPES)
    draft = checkpoint.begin(target := Path(folder).resolve())
    with checkpoint.writing(target):
        hf_folder.write_folder(model, draft, dtype)
        for file in draft.iterdir():
            checkpoint.seal(file)
        checkpoint.commit(target)
