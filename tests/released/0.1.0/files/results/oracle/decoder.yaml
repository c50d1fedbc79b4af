version: 1
model: __WORKING_FOLDER__/results/oracle
method: plain
