version: 1
kind: "97f4f6406972b472"
model: "5577593e0edc7d98"
prompts: "0997f7586c7efa8a"
sampling: "5594be754f7dd8fb"
