"""Every GPU check and benchmark, as one command."""
