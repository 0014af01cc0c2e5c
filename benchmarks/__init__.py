"""Speed and memory beside llama.cpp. See docs/performance.md."""
