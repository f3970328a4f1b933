"""Reading gin files, ours and Trax's, with errors that point at the line."""

from rltask.gin_files.bindings import Bindings, parse_config_file
from rltask.gin_files.files import ConfigError, find, shipped, without_gin_suffix

__all__ = ["Bindings", "ConfigError", "find", "parse_config_file", "shipped", "without_gin_suffix"]
