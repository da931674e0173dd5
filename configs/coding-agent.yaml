# The same tasks, for an agent that gives the model a shell in a sandbox.
extends: code.yaml
run: {dir: runs/coding-agent, steps: 4}
data: {system_prompt: null}
reward: {fn: null, workers: null}
environment: {agent: "examples/code/agent.py:solve", max_turns: 2, workers: 1}
rollout: {prompts_per_step: 4, max_new_tokens: 32, truncated: keep, truncation_penalty: 1.0}
eval: {every: null, samples_per_prompt: 2}
