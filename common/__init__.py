"""An MLPerf-style ResNet-50 trainer with one driver and two engines."""

__version__ = "0.4.0"
