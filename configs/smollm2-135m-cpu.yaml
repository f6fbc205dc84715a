# A useful drafter in an hour on two CPU cores. docs/training.md names the data and the result.
target: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  kind: eagle3
  depth: 4
  draft_vocab_size: 8192
data:
  - path: gsm8k_train.jsonl
    max_rows: 600
  - path: mbpp_prompts.jsonl
    max_rows: 100
  - path: self_instruct_seed.jsonl
    answers: 2
  - path: self_instruct_user_oriented.jsonl
    answers: 2
generation:
  max_new_tokens: 192
  temperature: 0.7
sequence_length: 1024
steps: 1100
output: runs/smollm2-135m-cpu
