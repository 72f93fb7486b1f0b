"""Errors and the plain records that every other folder shares."""
