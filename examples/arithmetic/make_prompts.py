"""Writes the examples' prompts beside this file. No held-out pair of numbers is trained on, in either order."""

import json
import random
from pathlib import Path
from typing import Any

HELD_OUT = 48


def write(name: str, rows: list[dict[str, Any]]) -> None:
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def conversation(a: int, b: int) -> dict[str, Any]:
    turns = [("user", f"What is {a} + {b}?"), ("assistant", f"The answer is {a + b}.")]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def main() -> None:
    rng = random.Random(0)
    pairs = [(a, b) for a in range(1, 21) for b in range(1, a + 1)]
    rng.shuffle(pairs)
    for name, chosen in (("eval", pairs[:HELD_OUT]), ("train", pairs[HELD_OUT:])):
        write(name, [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in chosen])
        differences = [{"question": f"What is {a} - {b}?", "answer": str(a - b), "id": 100 * a + b} for a, b in chosen]
        write(f"differences-{name}", differences)
        write(f"conversations-{name}", [conversation(a, b) for a, b in chosen[:32]])


if __name__ == "__main__":
    main()
