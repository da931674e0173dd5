# Teaches a 135M model to call a tool, before calculator.yaml. Its own chat template knows no tools, so here is one.
run: {dir: runs/calculator-start, epochs: 1, device: cpu}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data:
  supervised: true
  train: examples/calculator/conversations.jsonl
  chat_template_args:
    chat_template: |-
      {%- if tools %}{{ '<|im_start|>system\nTools: ' + (tools | map(attribute='function.name') | join(', ')) + '<|im_end|>\n' }}{% endif %}
      {%- for message in messages %}
        {{- '<|im_start|>' + message.role + '\n' + message.content }}
        {%- for call in message.tool_calls or [] %}{{ '<tool_call>' + (call.function | tojson) + '</tool_call>' }}{% endfor %}
        {{- '<|im_end|>\n' }}
      {%- endfor %}
      {%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
rollout: {prompts_per_step: 4}
optimizer: {lr: 1e-4}
checkpoint: {every: null}
