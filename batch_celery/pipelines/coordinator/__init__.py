"""Runs evaluations, which join the rules to the store, the user's code and the engine.

An evaluation is one transaction under a pipeline's lock. Start with `step`, and then read `evaluation`.
"""
