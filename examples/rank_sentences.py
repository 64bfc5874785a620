"""Ranks sentences by how close their meaning is to a query's, with MiniLM's embeddings.

    pip install ".[simulator]" huggingface_hub "tokenizers<1"
    python examples/rank_sentences.py
    python examples/rank_sentences.py "Where can I eat?" "The cafe opens at noon." "It may rain."

The model comes from the Hugging Face hub. Without a GPU its kernels are simulated.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import stridewise as sw

MODEL = "Xenova/all-MiniLM-L6-v2"
MOST_TEXTS, MOST_TOKENS = 1024, 256
QUERY = "How do I make my program run faster?"
SENTENCES = [
    "The cat slept on the warm windowsill.",
    "Simmer the sauce for twenty minutes.",
    "Profile the code, then optimise its slowest loop.",
    "She ran the marathon in under three hours.",
]


def embed(texts: list[str], precision: str | None = None) -> np.ndarray:
    """A vector of length 1 for each text."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(texts)
    mask = np.array([each.attention_mask for each in encodings], np.int64)
    inputs = {
        "input_ids": np.array([each.ids for each in encodings], np.int64),
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }

    # One program takes any of these sizes, so later calls find it in the cache.
    dims = {"batch_size": (1, MOST_TEXTS), "sequence_length": (1, MOST_TOKENS)}
    program = sw.compile(hf_hub_download(MODEL, "onnx/model.onnx"), dims=dims, precision=precision)
    tokens = program.run(inputs)["last_hidden_state"]

    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("query", nargs="?", default=QUERY, help="what to look for")
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="what to look in")
    parser.add_argument("--precision", choices=("f16", "bf16", "tf32"), help="faster than f32, the default")
    arguments = parser.parse_args()

    vectors = embed([arguments.query, *arguments.sentences], arguments.precision)
    similarities = vectors[1:] @ vectors[0]
    print(arguments.query)
    for position in np.argsort(-similarities):
        print(f"{similarities[position]:7.3f}  {arguments.sentences[position]}")


if __name__ == "__main__":
    main()
