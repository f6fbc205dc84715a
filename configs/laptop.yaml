# Five minutes on two CPU cores: `specjax train configs/laptop.yaml`.
# It shows the whole path. A useful drafter needs far more prompts; see docs/training.md.
target: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  kind: eagle3
  draft_vocab_size: 4096
data:
  - path: laptop_prompts.jsonl
    answers: 2
generation:
  max_new_tokens: 128
  temperature: 0.6
sequence_length: 768
steps: 160
held_out: 0.08
eval_every: 40
output: runs/laptop
