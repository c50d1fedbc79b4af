version: 1
model: example/target
method: auto
draft: example/draft
draft_vocabulary: __WORKING_FOLDER__/results/draft-vocab-trimming/vocabulary.safetensors
