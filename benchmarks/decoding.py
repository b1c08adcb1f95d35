"""Greedy decoding beside transformers. The tokens must be the same.

    python benchmarks/decoding.py
    python benchmarks/decoding.py SmolLM2 "one thread"

Names choose among the models and among the cases. Where none is named, all of them run.
"""

import sys

import numpy as np
from common import chosen, header, row, seconds_of, spread, thread_limit, verdict

import ref3d
from ref3d.inference import generate, load_model
from ref3d.training import Layout

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# Each with the cores that both contestants get.
CASES = {"one thread": (Layout(), 1), "two threads": (Layout(), 2), "tp=2": (Layout(tp=2), 2)}
PROMPTS = [
    "The tide came in slowly, and the boats",
    "Once upon a time there was a little village",
    "The history of the printing press begins in the",
    "To bake a loaf of bread, you first need",
]
TARGETS = {1: 1.25, 4: 1.3}  # by the number of prompts
PROMPT_TOKENS = 7  # each prompt is cut to this, so that transformers has no padding to pay for
NEW_TOKENS = 32
ROUNDS = 5


def speeds(model, peer, prompts, layout, cores):
    """Tokens per second in each round: ours, then the peer's."""
    import torch

    torch.set_num_threads(cores)
    ids = torch.tensor(prompts)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}

    @torch.inference_mode()
    def theirs():
        return peer.generate(ids, max_new_tokens=NEW_TOKENS, **options)[:, PROMPT_TOKENS:].tolist()

    def ours():
        with thread_limit(cores):
            results = generate(
                model, prompts, layout=layout, max_new_tokens=NEW_TOKENS, temperature=0
            )
        assert [result.tokens for result in results] == expected
        return max(result.seconds for result in results)

    expected = theirs()
    rounds = [(ours(), seconds_of(theirs)) for _ in range(ROUNDS)]
    return len(prompts) * NEW_TOKENS / np.transpose(rounds)


def reading_speeds(comm, shapes):
    """The limit for one prompt: every matrix times a vector, in NumPy, with nothing else done."""
    matrices = [np.ones(shape, np.float32) for shape in shapes]

    def read():
        for matrix in matrices:
            matrix @ matrix[0]

    return [1 / seconds_of(read, 4) for _ in range(ROUNDS)]


def run(models=MODELS, cases=CASES):
    import transformers

    transformers.logging.disable_progress_bar()
    columns = "Model", "Case", "Prompts", "ref3d", "transformers", "Ratio", "Target"
    header("Decoding, in tokens/s", *columns)
    for name in models:
        model = load_model(MODELS[name])
        peer = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype="float32")
        prompts = [model.tokenizer.encode(text)[:PROMPT_TOKENS] for text in PROMPTS]
        shapes = [tuple(weight.shape) for weight in peer.parameters() if weight.ndim == 2]
        for case in cases:
            layout, cores = CASES[case]
            for count, target in TARGETS.items():
                own, other = speeds(model, peer.eval(), prompts[:count], layout, cores)
                row(name, case, count, spread(own), spread(other), *verdict(own / other, target))
            if layout.world_size == 1:
                with thread_limit(cores):
                    [limit] = ref3d.launch(reading_speeds, 1, args=(shapes,), backend="shm")
                row(name, f"{case}; only reading the weights", 1, spread(limit), "", "", "none")


if __name__ == "__main__":
    run(*chosen(sys.argv[1:], MODELS, CASES))
