"""The built-in methods, by family. Importing a file registers its method, and the registry imports every file here."""
