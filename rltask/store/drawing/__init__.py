"""Which items there are to draw, and the reader that copies their rows."""
