# A few seconds on a laptop: for tests, and for trying things out.
model: {layers: 2, width: 48, heads: 6, kv_heads: 2, mlp_width: 96, context: 32}
optimizer: {name: muon, learning_rate: 5e-3, warmup_steps: 5}
train: {steps: 60, batch_size: 8, eval_every: 20, eval_tokens: 1024}
checkpoint: {every: 20, keep: 3}
