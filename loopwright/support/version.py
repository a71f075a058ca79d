"""The release number, kept at the bottom of the import order because stored files carry it."""

VERSION = "0.2.0"
