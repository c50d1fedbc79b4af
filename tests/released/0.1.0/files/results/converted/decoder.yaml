version: 1
model: __WORKING_FOLDER__/results/converted
method: plain
