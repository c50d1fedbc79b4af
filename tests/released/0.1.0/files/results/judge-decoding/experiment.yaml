version: 1
kind: "7853076d966c798f"
model: "9e7f1e64d16efca4"
prompts: "0997f7586c7efa8a"
sampling: "c5fdd230125fc829"
