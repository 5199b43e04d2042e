"""Builds JSON Schemas from Python types, checks their limits, lowers them for llguidance, and validates values.

Nothing in this package depends on the engine.
"""
