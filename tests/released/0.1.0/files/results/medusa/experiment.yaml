version: 1
kind: "d56dcc27ad9a2d25"
model: "df34127a69acc1eb"
prompts: "0997f7586c7efa8a"
sampling: "5594be754f7dd8fb"
