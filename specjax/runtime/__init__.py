"""Threads, files and limits around compiled programs. Nothing here knows what the programs do."""
