"""specjax, llama.cpp and transformers behind one interface. See `python -m benchmarks.peers -h`."""
