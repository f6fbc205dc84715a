# A few minutes on a laptop's CPU: `specjax train configs/laptop.yaml`.
# It shows the whole path. A useful drafter needs far more prompts; see docs/training.md.
target: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  kind: eagle3
  draft_vocab_size: 4096
data:
  - path: laptop_prompts.jsonl
    answers: 3
generation:
  max_new_tokens: 160
  temperature: 0.6
sequence_length: 512
batch_size: 2
steps: 300
held_out: 0.08
eval_every: 50
output: runs/laptop
