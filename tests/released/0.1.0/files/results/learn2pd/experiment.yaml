version: 1
kind: "00b4fb800df3d654"
model: "184d88ff29edb1ca"
prompts: "0997f7586c7efa8a"
sampling: "892b08a295dde997"
options: "block_size=32"
