"""Instruments that ask what a position method attends to, and whether it reasons correctly at length."""
