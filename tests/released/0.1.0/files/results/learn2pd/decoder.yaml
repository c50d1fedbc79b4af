version: 1
model: example/denoiser
method: learn2pd
options:
  block_size: 32
  filter: __WORKING_FOLDER__/results/learn2pd
