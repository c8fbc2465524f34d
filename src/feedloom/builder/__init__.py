"""The offline build: source data in, a generation of artifacts out."""
