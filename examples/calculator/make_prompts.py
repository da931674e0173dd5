"""Writes products that are too hard without the tool, and a few conversations that show how to call it."""

import json
import random
from pathlib import Path
from typing import Any


def conversation(a: int, b: int) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    messages = [
        {"role": "user", "content": f"What is {a} * {b}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "multiply"}}]}


def main() -> None:
    pairs = random.Random(0).sample([(a, b) for a in range(12, 100) for b in range(12, a)], 112)
    files = {
        "conversations": [conversation(a, b) for a, b in pairs[:32]],
        "eval": [{"question": f"What is {a} * {b}?", "answer": a * b} for a, b in pairs[32:48]],
        "train": [{"question": f"What is {a} * {b}?", "answer": a * b} for a, b in pairs[48:]],
    }
    for name, rows in files.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
