"""Threads, futures and checks that know nothing about graphs."""
