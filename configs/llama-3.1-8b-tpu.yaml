# Llama-3.1-8B on a TPU v6e slice of 4 to 32 chips (a power of two).
# Run the same command on every host, with `output` in a gs:// bucket or on a shared disk.
# Point `data` at your own prompts or conversations. The settings are a starting point, not tuned.
target: meta-llama/Llama-3.1-8B-Instruct
drafter:
  kind: eagle3
  draft_vocab_size: 32000
data:
  - path: data/conversations.jsonl
    regenerate: true
generation:
  max_new_tokens: 2048
sequence_length: 8192
batch_size: 8
steps: 20000
eval_every: 500
save_every: 500
mesh:
  data: -1
  model: 4
distributed: true
output: runs/llama-3.1-8b
