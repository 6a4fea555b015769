"""State as each format version stored it, which every later release must open."""
