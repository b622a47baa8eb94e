# The shape of Llama 3 8B, for wb.estimate. To train it, add data.path with a token file.
model:
  layers: 32
  width: 4096
  heads: 32
  kv_heads: 8
  mlp_width: 14336
  vocab_size: 128256
  context: 4096
  rope_theta: 500000
  dtype: bfloat16
  remat: true
optimizer: {learning_rate: 3e-4, schedule: cosine, warmup_steps: 2000, weight_decay: 0.1, momentum: 0.95, ns_dtype: bfloat16}
train: {steps: 100000, batch_size: 256, microbatches: 4, eval_every: 1000, eval_tokens: 4194304}
checkpoint: {every: 500}
