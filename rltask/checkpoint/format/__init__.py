"""The bytes of a save, which docs/format.md describes."""
