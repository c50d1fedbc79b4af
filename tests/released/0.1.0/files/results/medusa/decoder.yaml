version: 1
model: __WORKING_FOLDER__/models/target
method: medusa
draft: __WORKING_FOLDER__/results/medusa
