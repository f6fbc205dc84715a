"""Threads and files around compiled programs. Nothing here knows what the programs do."""
