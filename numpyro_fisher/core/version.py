"""The library's version, which the build reads and every saved result records."""

__version__ = "0.1.0"
