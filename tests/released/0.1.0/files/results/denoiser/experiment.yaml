version: 1
kind: "denoiser from scratch"
