"""Turns a bound Ray DAG into a Plan: each actor's steps and the edges between them.

Nothing here contacts Ray or maps memory, so a refused graph leaves nothing to clean up.
"""
