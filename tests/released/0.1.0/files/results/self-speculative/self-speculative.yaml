version: 1
model: example/target
method: self-speculative
options:
  skip_attention:
  - 2
  skip_mlp: []
  draft_length: 8
  min_confidence: 0.8
