version: 1
kind: "58e46b89eda97d8f"
model: "9e7f1e64d16efca4"
prompts: "0997f7586c7efa8a"
sampling: "5594be754f7dd8fb"
