# Character-level Tiny Shakespeare, from Andrej Karpathy's char-rnn. It is downloaded once, unless data.path names a copy.
model: {layers: 3, width: 128, heads: 4, kv_heads: 2, mlp_width: 352, context: 64, unroll: true}
data:
  url: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  tokenizer: characters
  validation_fraction: 0.1
optimizer: {name: muon, learning_rate: 1.8e-2, adam_scale: 3, warmup_steps: 10, final_fraction: 0.02}
train: {steps: 244, batch_size: 16, eval_every: 244, eval_tokens: null}
checkpoint: {every: 244}
placement: {mesh: data=-1, devices: 2, spare_devices: false}
