"""Configs, the problems that they describe, and run folders."""
