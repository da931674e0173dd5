"""Writes the suite's random model and rollouts beside this file. The stored curves must be updated afterwards."""

from pathlib import Path

from megatron_rl.benchmarks.synthetic import TINY_CONFIG, random_trajectories, write_random_model
from megatron_rl.data.rollout_format import write_line

HERE, VOCABULARY, STEPS = Path(__file__).parent, 97, 4
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4}

if __name__ == "__main__":
    write_random_model(HERE / "model", TINY_CONFIG | SHAPE | {"head_dim": 8, "bos_token_id": 1, "eos_token_id": 2})
    with (HERE / "rollouts.jsonl").open("w") as file:
        for step in range(1, STEPS + 1):
            batch = random_trajectories(VOCABULARY, groups=4, samples=3, prompt=10, response=10, seed=step)
            file.writelines(write_line(trajectory, step) for trajectory in batch)
