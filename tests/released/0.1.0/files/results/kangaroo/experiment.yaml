version: 1
kind: "1a173975b9c12f4c"
model: "9e7f1e64d16efca4"
prompts: "0997f7586c7efa8a"
sampling: "5594be754f7dd8fb"
