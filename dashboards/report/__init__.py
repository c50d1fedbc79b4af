"""The HTML report of a bench or a sweep, with its tables and charts."""
