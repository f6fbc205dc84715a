# Qwen3-8B on 1, 2, 4 or 8 GPUs of 80 GB in one host.
# Point `data` at your own prompts or conversations. The settings are a starting point, not tuned.
target: Qwen/Qwen3-8B
drafter:
  kind: dspark
  draft_vocab_size: 32000
  mask_token_id: 151669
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
output: runs/qwen3-8b
