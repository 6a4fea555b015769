"""How good goals and groupings are."""
