"""Workers, which hold the models, and the code that places them on devices, starts them and replaces them."""
