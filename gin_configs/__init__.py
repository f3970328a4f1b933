"""The configs that ship with rltask, installed as `rltask.gin_configs`."""
