"""From flags, config files and presets to checked dataclasses."""
