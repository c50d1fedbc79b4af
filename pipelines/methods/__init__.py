"""One file for each method. Importing a file registers its method, and every file here is imported."""
