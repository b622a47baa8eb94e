# Llama-70B served with 8-way tensor parallelism: each layer all-reduces a [tokens, width] activation twice.
width: 8192
layers: 80
calls_per_layer: 2
devices: 8
dtype: bfloat16
sweep_tokens: [1, 4, 16, 64, 256, 1024, 8192]  # each algorithm alone, from 16 KiB to 128 MiB
replay_tokens: [4, 64]  # a whole decode step, at these numbers of concurrent requests
repeats: 20
replay_repeats: 5
seed: 0
