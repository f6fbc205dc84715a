# About an hour on two CPU cores. Run it in a folder with the four data files of docs/training.md.
target: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  kind: eagle3
  draft_vocab_size: 4096
  depth: 4
data:
  - {path: gsm8k_train.jsonl, max_rows: 900}
  - {path: mbpp_prompts.jsonl, max_rows: 100}
  - self_instruct_seed.jsonl
  - self_instruct_user_oriented.jsonl
generation:
  temperature: 0
  max_new_tokens: 160
dtype: float32  # Faster than bfloat16 on a CPU without instructions for it.
loss: {ttt_steps: 2}
sequence_length: 1024
steps: 900
eval_every: 100
save_every: 100
output: runs/smollm2-135m
