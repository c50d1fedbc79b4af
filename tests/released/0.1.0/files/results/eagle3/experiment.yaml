version: 1
kind: "110ad9e913c1fe28"
model: "df34127a69acc1eb"
prompts: "0997f7586c7efa8a"
sampling: "5594be754f7dd8fb"
