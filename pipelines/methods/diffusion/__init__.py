"""Methods for diffusion models, one file for each paper. A file declares the paper's parts and chooses them."""
