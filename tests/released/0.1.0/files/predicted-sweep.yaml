decoder: {model: example/target, draft: example/draft, threads: 1}
methods: [speculative]
prompts: requests.jsonl
sampling: {max_tokens: 12}
profile: profile.json
trials: 2
repeats: 1
