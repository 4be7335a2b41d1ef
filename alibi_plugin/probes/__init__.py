"""Instruments that ask what a position method attends to, and whether it reasons correctly at length.

Each probe is a class in `settings.py`, and a module with `run`, `plot` and `print_results`.
"""
