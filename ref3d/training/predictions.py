"""From the last stage's outputs, one tree for each micro-batch, to whole arrays on every rank."""

import pickle
from collections.abc import Sequence

import numpy as np

from ref3d.comm.communicator import Communicator
from ref3d.errors import UsageError
from ref3d.nn.trees import Tree, named_leaves, tree_map, with_leaves
from ref3d.pipeline.handover import pickled


def join_outputs(outputs: Sequence[Tree], pipeline: Communicator, root: int) -> Tree:
    """Only `root`, the pipeline rank of the last stage, has any `outputs`."""
    arrays = _join_rows(outputs) if outputs else []
    if pipeline.size == 1:
        return with_leaves(outputs[0], arrays)
    # The other stages first learn the structure, and so how many arrays will follow.
    own = pickled(with_leaves(outputs[0], range(len(arrays)))) if outputs else None
    numbered = pickle.loads(pipeline.share("outputs", own)[root])
    return tree_map(lambda i: pipeline.broadcast(arrays[i] if outputs else None, root), numbered)


def _join_rows(outputs: Sequence[Tree]) -> list[np.ndarray]:
    named = [named_leaves(each, "outputs") for each in outputs]
    if any(list(each) != list(named[0]) for each in named):
        raise UsageError(
            "the last layer returned different structures for different micro-batches, so "
            "predict cannot join them; return the same entries every time"
        )
    for name, x in named[0].items():
        if x.ndim == 0:
            raise UsageError(
                f"predict joins the micro-batches' outputs along dim 0, which {name} lacks; "
                "have the last layer return a value for each row"
            )
    return [np.concatenate([each[name].to_dense() for each in named]) for name in named[0]]
