"""The registry of decoding methods: the base declaration, one declaration for each family, and plug-in loading."""
