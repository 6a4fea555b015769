"""How data moves: formats, stages, stores, and the two ways to run them."""
