"""The steps' values: one column for each leaf, held in blocks."""
