"""The config: its sections, its files, its limits, and the kinds of parts that it can name."""

from reion.config.config import Config
from reion.config.loading import ConfigSource, load_config, parse_config, stored_config

__all__ = ["Config", "ConfigSource", "load_config", "parse_config", "stored_config"]
