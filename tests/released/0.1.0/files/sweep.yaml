version: 1
name: counting
decoder: {model: models/target, draft: models/draft, threads: 1}
plugins: [plugins/my_drafter.py]
methods: [speculative, my-drafter]
space:
  draft_length: {low: 1, high: 8}
  speculative: {min_confidence: [0.0, 0.2]}
prompts: prompts.jsonl
raw: false
limit: 4
sampling: {max_tokens: 12}
concurrency: 1
objective: tokens_per_pass
constraints: {identical: 1.0}
max_score_loss: 0.01
trials: 3
minutes: 600
prune: true
replay: true
engine: outrider
workers: 1
repeats: 1
seed: 0
log_text: false
