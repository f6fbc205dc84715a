# A useful drafter in minutes on one GPU. docs/training.md names the data and the result.
target: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  kind: eagle3
  depth: 4
data:
  - path: gsm8k_train.jsonl
  - path: mbpp_prompts.jsonl
  - path: self_instruct_seed.jsonl
    answers: 16
  - path: self_instruct_user_oriented.jsonl
    answers: 16
generation:
  max_new_tokens: 256
  temperature: 0.7
optimizer:
  learning_rate: 0.0045
sequence_length: 4096
steps: 3000
eval_every: 500
save_every: 1000
reuse_gib: 0
output: runs/smollm2-135m-h100
