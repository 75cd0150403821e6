"""A model proves itself before it trains: a tiny random copy of it is computed in each of yeto's ways."""
