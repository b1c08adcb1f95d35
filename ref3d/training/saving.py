"""Save a trainer's state, and load it under any layout. No rank ever holds the whole model."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ref3d.arrays import to_host, widen
from ref3d.errors import UsageError
from ref3d.files import folders
from ref3d.models.recognition import recognise
from ref3d.models.tokenizer import Tokenizer
from ref3d.sharding.placements import Replicate
from ref3d.tensor import ParallelTensor
from ref3d.training.checkpoint import Checkpoint, fingerprint
from ref3d.training.manifest import Fingerprint, write_manifest

if TYPE_CHECKING:
    from ref3d.training.trainer import Trainer

FILE_BYTES = 256 * 2**20  # a rank starts another file at this size, and lets go of what it wrote


def _own_tensors(trainer: Trainer) -> Iterator[tuple[str, str, ParallelTensor]]:
    """Each (kind, name, tensor) that this rank is to write. Of its copies, one writes a shard."""
    model, at = trainer._model, trainer.mesh.coords

    def is_mine(weight: Any, turn: int) -> bool:
        first_on_tp = at["tp"] == 0 or weight.placements["tp"] != Replicate()
        mine = turn % trainer.layout.dp == at["dp"] and model.holders(weight)[0] == at["pp"]
        return mine and first_on_tp and 0 not in weight.sharding.local_shape(trainer.mesh.position)

    for turn, bucket in enumerate(trainer._buckets):
        flats = {"weight": bucket.master, **dict(zip(trainer.optimizer.state_names, bucket.state))}
        for kind, flat in flats.items():
            for weight, tensor in zip(bucket.members, bucket.tensors(flat)):
                if is_mine(weight, turn):
                    yield kind, model.names[weight], tensor
    for turn, weight in enumerate(trainer._frozen):
        if is_mine(weight, turn):
            yield "weight", model.names[weight], weight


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
    fields: dict[str, Any] = {
        "model": asdict(gpt.config),
        "tokenizer": {"files": files, "end_tokens": tokenizer.end_tokens},
    }
    if tokenizer.numbers:
        fields["tokenizer"]["numbers"] = True
    if any(ours != theirs for ours, theirs in gpt.names.items()):
        fields["names"] = gpt.names
    if gpt.origin and gpt.origin.hub_settings:
        fields["hub"] = gpt.origin.hub_settings
    return fields, tokenizer.files or {}


def _seal(path: Path) -> Fingerprint:
    folders.finish_file(path)
    return fingerprint(path)


def save(
    trainer: Trainer, folder: Path, about: Mapping[str, Any], tokenizer: Tokenizer | None = None
) -> None:
    """`about` joins the manifest."""
    from safetensors.numpy import save_file

    comm, draft = trainer.mesh.comm, folders.draft_of(folder)
    if comm.rank == 0:
        folders.begin(folder)
    comm.barrier()
    files: dict[str, Any] = {}
    pieces, arrays = [], dict[str, np.ndarray]()

    def current() -> str:
        return f"rank{comm.rank}-{len(files)}.safetensors"

    def flush() -> None:
        with folders.writing(folder):
            save_file(arrays, draft / current())
            files[current()] = _seal(draft / current())
        arrays.clear()

    for kind, name, tensor in _own_tensors(trainer):
        array = arrays[f"{kind}/{name}"] = np.array(widen(to_host(tensor.local)), order="C")
        piece = {
            "file": current(),
            "offset": [s.start for s in tensor.slices],
            "shape": array.shape,
        }
        pieces.append([kind, name, {"shape": tensor.shape, "dtype": array.dtype.name}, piece])
        if sum(each.nbytes for each in arrays.values()) >= FILE_BYTES:
            flush()
    if arrays:
        flush()

    lines = comm.gather(np.frombuffer(json.dumps([files, pieces]).encode() + b"\n", np.uint8))
    if comm.rank == 0:
        tensors: dict[str, Any] = {}
        for own_files, own_pieces in map(json.loads, lines.tobytes().splitlines()):
            files |= own_files
            for kind, name, whole, piece in own_pieces:
                entry = tensors.setdefault(kind, {}).setdefault(name, whole | {"pieces": []})
                entry["pieces"].append(piece)
        scale = trainer.loss_scale and asdict(trainer.loss_scale)
        progress = {"step": trainer.steps_taken, "updates": trainer._updates, "loss_scale": scale}
        model, texts = _describe_model(trainer._model.functions, tokenizer)
        with folders.writing(folder):
            for name, text in texts.items():
                (draft / name).write_bytes(text.encode())
                files[name] = _seal(draft / name)
            content = {**progress, **about, **model, "files": files, "tensors": tensors}
            folders.finish_file(write_manifest(draft, content))
            folders.commit(folder)
    comm.barrier()


def load(trainer: Trainer, saved: Checkpoint) -> None:
    comm, manifest, weights = trainer.mesh.comm, saved.manifest, trainer._model.weights
    saved.verify(slice(comm.rank, None, comm.size))
    kinds = ("weight", *trainer.optimizer.state_names)
    stored = {
        (k, n): tuple(t["shape"])
        for k, each in manifest["tensors"].items()
        for n, t in each.items()
    }
    wanted = {
        (kind, name): weight.shape
        for name, weight in weights.items()
        for kind in (kinds if weight.requires_grad else kinds[:1])
        if weight.numel()
    }
    for kind, name in sorted(stored.keys() | wanted.keys()):
        there, here = (shapes.get((kind, name), "absent") for shapes in (stored, wanted))
        if there != here:
            raise UsageError(
                f"{saved.folder} does not fit this trainer: the {kind} of {name} is {there} there, "
                f"and {here} here; make the layers and the optimizer as when it was saved"
            )
    comm.barrier()  # nothing changes until every file is known to be good

    def read(weight: Any, kind: str) -> Any:
        if not weight.numel():
            return trainer.mesh.xp.empty(weight.shape)
        return trainer.mesh.to_device(saved.read(trainer._model.names[weight], weight.slices, kind))

    for bucket in trainer._buckets:
        for kind, flat in zip(kinds, [bucket.master, *bucket.state]):
            whole = trainer.mesh.xp.concatenate([read(w, kind).ravel() for w in bucket.members])
            flat[...] = whole[bucket.own]
        bucket.publish()
    for weight in trainer._frozen:
        weight.local = read(weight, "weight").astype(weight.dtype)
    trainer.steps_taken, trainer._updates = manifest["step"], manifest["updates"]
    if manifest["loss_scale"]:
        trainer.loss_scale = manifest["loss_scale"]
