version: 1
kind: "3a501e4f213c677b"
model: "df34127a69acc1eb"
prompts: "0997f7586c7efa8a"
sampling: "2b27610fbba4546c"
