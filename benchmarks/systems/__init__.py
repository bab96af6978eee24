"""Each system under test: how its cluster starts, and how its Python client is best used."""
