"""Views turn the items that a sampler has chosen into batches."""
