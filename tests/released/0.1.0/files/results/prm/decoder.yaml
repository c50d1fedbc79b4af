version: 1
model: example/target
method: best-of-n
options:
  separator: '

    '
reward: __WORKING_FOLDER__/results/prm
