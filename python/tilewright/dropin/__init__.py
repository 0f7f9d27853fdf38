"""Modules that stand in for other kernel packages. Each renames arguments and makes views for an engine."""
