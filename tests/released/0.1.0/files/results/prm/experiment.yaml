version: 1
kind: "e3d332ee0eec1238"
model: "9e7f1e64d16efca4"
prompts: "0997f7586c7efa8a"
sampling: "5633cff05b5f1367"
solutions: "32"
rollouts: "32"
separator: "275c6e27"
