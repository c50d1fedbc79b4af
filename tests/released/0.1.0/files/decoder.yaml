version: 1
model: models/target
draft: models/draft
draft_vocabulary: 250
method: speculative
options: {draft_length: 3, min_confidence: 0.0}
plugins: [plugins/my_drafter.py]
placement: local
devices: 1
tensor_parallel: 1
pipeline_parallel: 1
actor_timeout_s: 15
autoscale_timeout_s: 300
device: cpu
backend: auto
dtype: float32
quantization: {draft: none}
activations: float32
batch_invariant: false
chat_template_kwargs: {enable_thinking: false}
threads: 1
cache_tokens: 1024
max_batch: 8
prefill_chunk: 16
