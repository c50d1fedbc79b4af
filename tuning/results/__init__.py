"""The results of a bench or a sweep: their schema, their files, and their MLflow runs."""
