#!/usr/bin/env python3
"""Fetches a GPT-2 model from Hugging Face, and turns text into its tokens for train_gpt --data.

Needs `pip install huggingface_hub tokenizers`. Prints the model's folder, for train_gpt --init.
"""

import argparse
import struct
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MAGIC = b"shardopt tokens\n"


def fetch(model: str) -> Path:
    """`model` is a name on the hub, or a folder."""
    if Path(model).is_dir():
        return Path(model)
    names = ("config.json", "tokenizer.json", "model.safetensors")
    paths = [Path(hf_hub_download(model, name)) for name in names]
    return paths[0].parent


def write_tokens(folder: Path, texts: list[Path], output: Path) -> list[int]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = "".join(path.read_text(encoding="utf-8-sig") for path in texts)
    tokens: list[int] = tokenizer.encode(text).ids
    numbers = struct.pack(f"<{1 + len(tokens)}i", tokenizer.get_vocab_size(), *tokens)
    output.write_bytes(MAGIC + numbers)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 text files")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, default=Path("tokens.bin"))
    arguments = parser.parse_args()
    folder = fetch(arguments.model)
    write_tokens(folder, arguments.texts, arguments.output)
    print(folder)


if __name__ == "__main__":
    main()
