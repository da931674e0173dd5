"""Chat templates for the byte tokenizer, which behave as well-known ones do."""

import shutil

# As Qwen3's: tools in the system turn, calls as JSON in tags, results in a user's turn, and reasoning only after the
# last question.
REASONING_AND_TOOLS = """\
{%- if tools %}{{ '<|start|>system\\nTools: ' + (tools | tojson) + '<|end|>\\n' }}{% endif -%}
{%- set last = namespace(question=0) -%}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor -%}
{%- for m in messages -%}
{%- if m.role == 'assistant' -%}
  {%- set thought = m.reasoning_content or (m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '') -%}
  {{- '<|start|>assistant\\n' -}}
  {%- if thought and loop.index0 > last.question %}{{ '<think>\\n' + (thought | trim) + '\\n</think>\\n\\n' }}{% endif -%}
  {{- m.content.split('</think>')[-1].lstrip() -}}
  {%- for call in m.tool_calls or [] -%}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' + (call.function.arguments | tojson) + '}\\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|end|>\\n' -}}
{%- elif m.role == 'tool' -%}
  {{- '<|start|>user\\n<tool_response>\\n' + m.content + '\\n</tool_response><|end|>\\n' -}}
{%- else -%}
  {{- '<|start|>' + m.role + '\\n' + m.content + '<|end|>\\n' -}}
{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif -%}
"""
# As DeepSeek-R1's: the prompt opens the reasoning, and no past message keeps any.
OPENS_REASONING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\\n<think>\\n' }}{% endif %}"
)


def with_template(source, template, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    return folder
