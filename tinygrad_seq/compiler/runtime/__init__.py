"""Caching compiled code, dividing its work among threads, and launching it."""
