# The demo: bytes of Python's own source. Its sizes divide by 8, 6, 4, 3 and 2 devices.
model: {layers: 2, width: 96, heads: 6, kv_heads: 2, mlp_width: 288, context: 64}
optimizer: {name: muon, learning_rate: 8e-3, adam_scale: 2, warmup_steps: 10}
train: {steps: 240, batch_size: 24, eval_every: 40, eval_tokens: 8192}
checkpoint: {every: 40, keep: 3}
