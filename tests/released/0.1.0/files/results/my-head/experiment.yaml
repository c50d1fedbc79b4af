version: 1
kind: "b1adf7e1ec1e3195"
model: "df34127a69acc1eb"
prompts: "0997f7586c7efa8a"
sampling: "5594be754f7dd8fb"
