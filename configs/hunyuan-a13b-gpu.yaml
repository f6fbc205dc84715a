# Hunyuan-A13B on 4 or 8 GPUs of 80 GB in one host.
# Point `data` at your own prompts or conversations. The settings are a starting point, not tuned.
target: tencent/Hunyuan-A13B-Instruct
drafter:
  kind: eagle3
  draft_vocab_size: 32000
  intermediate_size: 12288
data:
  - path: data/conversations.jsonl
    regenerate: true
generation:
  max_new_tokens: 2048
chat_template_kwargs:
  enable_thinking: false
sequence_length: 8192
batch_size: 8
steps: 20000
eval_every: 500
save_every: 500
mesh:
  data: -1
  model: 4
output: runs/hunyuan-a13b
