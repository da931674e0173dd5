"""Writes the quickstart's prompts beside this file. No held-out sum is trained on, in either order."""

import json
import random
from pathlib import Path

HELD_OUT = 48


def main() -> None:
    rng = random.Random(0)
    pairs = [(a, b) for a in range(1, 21) for b in range(1, a + 1)]
    rng.shuffle(pairs)
    for name, chosen in (("eval", pairs[:HELD_OUT]), ("train", pairs[HELD_OUT:])):
        rows = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in chosen]
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
