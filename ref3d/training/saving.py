"""Save a trainer's state, and load it under any layout. No rank ever holds the whole model.

Every tensor knows which slice of the whole it is. So each rank writes its own pieces, with their
offsets, and reads whichever slices its new layout gives it. No tensor is sent either way.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ref3d.arrays import to_host, widen
from ref3d.files import folders
from ref3d.models.config import GPTConfig
from ref3d.models.recognition import recognise
from ref3d.models.tokenizer import Tokenizer
from ref3d.sharding.geometry import PIPELINE_AXIS
from ref3d.tensor import ParallelTensor
from ref3d.training.checkpoint import Checkpoint, fingerprint
from ref3d.training.manifest import Fingerprint, ModelShape, write_manifest
from ref3d.training.model import Model
from ref3d.training.precision import LossScale
from ref3d.training.resuming import check_fits_trainer
from ref3d.training.weights import Weights

FILE_BYTES = 256 * 2**20  # a rank starts another file at this size, and lets go of what it wrote


@dataclass(frozen=True)
class Progress:
    step: int
    updates: int  # the steps that were not skipped
    loss_scale: LossScale | None


def _own_tensors(model: Model, weights: Weights) -> Iterator[tuple[str, str, ParallelTensor]]:
    """Each (kind, name, tensor) that this rank is to write. Copies take turns."""
    mesh = model.mesh
    for turn, weight in enumerate(weights):
        if model.holders[weight.parameter][0] != mesh.coords[PIPELINE_AXIS]:
            continue
        precise = weight.at_rest if weight.master is None else weight.master
        for kind, tensor in {"weight": precise, **weight.state}.items():
            copies = mesh.group(*tensor.sharding.copied_along())
            if turn % copies.size == copies.rank and tensor.local.size:
                yield kind, weight.name, tensor


def _describe_model(
    layers: Mapping[str, Any], tokenizer: Tokenizer | None
) -> tuple[dict[str, Any], Mapping[str, str]]:
    """For a GPT, what `generate` and `export` need: the manifest's fields, and further files."""
    gpt = recognise(layers)
    if gpt is None:
        return {}, {}
    if tokenizer is None and gpt.origin:
        tokenizer = gpt.origin.tokenizer
    if tokenizer is None:  # the trainer saw only ids; 256 of them are taken to be bytes
        tokenizer = Tokenizer(numbers=None if gpt.config.vocab == 256 else gpt.config.vocab)
    files = None if tokenizer.files is None else list(tokenizer.files)
    about: dict[str, Any] = {
        "model": _fields_of(gpt.config),
        "tokenizer": {"files": files, "end_tokens": tokenizer.end_tokens},
    }
    if tokenizer.numbers:
        about["tokenizer"]["numbers"] = True
    if any(ours != theirs for ours, theirs in gpt.names.items()):
        about["names"] = gpt.names
    if gpt.origin and gpt.origin.hub_settings:
        about["hub"] = gpt.origin.hub_settings
    return about, tokenizer.files or {}


def _fields_of(config: GPTConfig) -> dict[str, Any]:
    """An option at its default is left out, so that a release which lacks it can read on."""
    required = ModelShape.__required_keys__
    return {
        field.name: getattr(config, field.name)
        for field in fields(config)
        if field.name in required or getattr(config, field.name) != field.default
    }


def _seal(path: Path) -> Fingerprint:
    folders.finish_file(path)
    return fingerprint(path)


def save(
    model: Model,
    weights: Weights,
    progress: Progress,
    folder: Path,
    about: Mapping[str, Any],
    tokenizer: Tokenizer | None,
) -> None:
    """`about` joins the manifest."""
    comm = model.mesh.comm
    if comm.rank == 0:
        folders.begin(folder)
    comm.barrier()
    own = _write_pieces(_own_tensors(model, weights), folder, comm.rank)

    # Rank 0 learns what everyone wrote, and makes the folder a checkpoint.
    lines = comm.gather(np.frombuffer(json.dumps(own).encode() + b"\n", np.uint8))
    if comm.rank == 0:
        files: dict[str, Fingerprint] = {}
        tensors: dict[str, Any] = {}
        for own_files, own_pieces in map(json.loads, lines.tobytes().splitlines()):
            files |= own_files
            for kind, name, whole, piece in own_pieces:
                entry = tensors.setdefault(kind, {}).setdefault(name, whole | {"pieces": []})
                entry["pieces"].append(piece)
        gpt, texts = _describe_model(model.functions, tokenizer)
        draft = folders.draft_of(folder)
        with folders.writing(folder):
            for name, text in texts.items():
                (draft / name).write_bytes(text.encode())
                files[name] = _seal(draft / name)
            content = {**asdict(progress), "optimizer": type(weights.optimizer).__name__}
            content |= {**about, **gpt, "files": files, "tensors": tensors}
            folders.finish_file(write_manifest(draft, content))
            folders.commit(folder)
    comm.barrier()


def _write_pieces(
    tensors: Iterator[tuple[str, str, ParallelTensor]], folder: Path, rank: int
) -> tuple[dict[str, Fingerprint], list[Any]]:
    """Write them to the folder's draft. Return the files, and a record of each piece."""
    from safetensors.numpy import save_file

    files: dict[str, Fingerprint] = {}
    records = []
    arrays: dict[str, np.ndarray] = {}

    def current_file() -> str:
        return f"rank{rank}-{len(files)}.safetensors"

    def write_file() -> None:
        path = folders.draft_of(folder) / current_file()
        with folders.writing(folder):
            save_file(arrays, path)
            files[path.name] = _seal(path)
        arrays.clear()

    for kind, name, tensor in tensors:
        array = np.array(widen(to_host(tensor.local)), order="C")
        arrays[f"{kind}/{name}"] = array
        offset = [each.start for each in tensor.slices]
        piece = {"file": current_file(), "offset": offset, "shape": array.shape}
        records.append([kind, name, {"shape": tensor.shape, "dtype": array.dtype.name}, piece])
        if sum(each.nbytes for each in arrays.values()) >= FILE_BYTES:
            write_file()
    if arrays:
        write_file()
    return files, records


def load(model: Model, weights: Weights, saved: Checkpoint) -> Progress:
    comm = model.mesh.comm
    saved.verify(share=slice(comm.rank, None, comm.size))
    check_fits_trainer(saved, model, weights)
    comm.barrier()  # nothing changes until every file is known to be good
    for weight in weights:
        if weight.parameter.numel():  # an empty tensor has no pieces, and so is not stored
            weight.assign(partial(saved.read, weight.name))
        for kind, tensor in weight.state.items():
            if tensor.numel():
                stored = saved.read(weight.name, tensor.slices, kind)
                tensor.local[...] = model.mesh.to_device(stored)
    manifest = saved.manifest
    return Progress(manifest["step"], manifest["updates"], manifest["loss_scale"])
