run:
  dir: run
  steps: 2
  epochs: null
  seed: 0
  device: cpu
  timeout_seconds: 1800.0
  accept_changes: []
model:
  path: model
  overrides: {}
  dtype: float32
  layers: auto
  fp8: false
  lora:
    rank: 2
    alpha: 4.0
    targets: null
    init: null
    sync: auto
parallel:
  tensor: 1
  pipeline: 1
  virtual_pipeline: 1
  context: 1
  expert: 2
  sequence: false
  overlap_grad_reduce: null
  overlap_param_gather: null
data:
  train: null
  eval: null
  supervised: false
  prompt_key: null
  answer_key: null
  missing_answers: null
  tools_key: tools
  system_prompt: null
  chat_template: true
  chat_template_args: {}
  template_date: null
  max_prompt_tokens: null
  overlong: drop
  shuffle: true
reward:
  fn: null
  args: {}
  group_fn: null
  group_args: {}
  right_key: null
  right_from: 1.0
  timeout_seconds: 60.0
  workers: null
  async_calls_per_worker: 32
  max_failure_rate: 0.1
environment:
  name: null
  agent: null
  args: {}
  max_turns: 1
  timeout_seconds: 3600.0
  workers: null
  host: 127.0.0.1
  tool_call_format: null
  history: template
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 256
  max_context_tokens: null
  temperature: 0.7
  top_p: 1.0
  top_k: null
  stop_tokens: []
  stop_strings: []
  servers: []
  colocate: null
  max_staleness: 0
  keep_cache: false
  drop_tied_groups: false
  tie_key: null
  max_sampling_rounds: 4
  oversample: 0.0
  max_episodes_in_flight: null
  workers: null
  truncated: keep
  truncation_penalty: 1.0
  overlong_buffer_tokens: null
  overlong_penalty: 1.0
  max_logprob_gap: null
  dump: false
  replay: rollouts.jsonl
eval:
  every: null
  before_training: true
  max_prompts: null
  samples_per_prompt: 1
  temperature: 0.0
  top_p: 1.0
  top_k: null
  max_new_tokens: null
server:
  count: null
  tensor: 1
  nodes: null
  command: null
  args: []
  max_concurrent_requests: 256
  start_timeout_seconds: 1800.0
  late_seconds: 60.0
  hang_seconds: 120.0
  max_restarts: 8
sync:
  method: broadcast
  bucket_mib: null
  timeout_seconds: 300.0
  senders_per_stage: null
  address: null
algorithm:
  advantage: gae
  advantage_config: {}
  gamma: 1.0
  lam: 0.9
  whiten: true
  loss_fn: ppo
  loss_fn_config: {}
  aggregation: token_mean
  minibatches: 1
  passes: 1
  old_logprobs: trainer
  kl_penalty_coef: 0.0
  reference: null
  entropy_coef: 0.0
  replay_routes: false
  correction:
    max_weight: null
    reject_level: null
    reject_low: null
    reject_high: null
    veto_below: null
  distillation:
    coef: 0.0
    teacher: null
    tensor: 1
    tokenizer: null
critic:
  lr: 0.02
  warmup_steps: 0
  value_clip: 0.5
  offload: null
train:
  max_tokens_per_microbatch: 8192
  share_prefixes: true
  skip_zero_gradient: true
  recompute: none
  logits_dtype: model
  head_chunk_tokens: null
  profile_steps: []
optimizer:
  lr: 0.02
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  clip_grad: 1.0
  offload: false
  moments_dtype: float32
  schedule: constant
  warmup_steps: 0
  decay_steps: null
  min_lr: 0.0
checkpoint:
  every: 2
  keep: 3
  keep_best: null
  best_is: null
  background: false
tracking:
  samples_every: null
  stop_on: []
  wandb_project: null
  wandb_group: null
  wandb_name: null
